"""``get_scheduler`` in a plain torch loop."""

import copy
import inspect
import io

import pytest
import torch
import transformers
from accelerate import Accelerator

from hf_lr_extras import RAdam, Schedule, get_scheduler, register_schedule
from hf_lr_extras.schedules import STOCK_SCHEDULES


def make(rates=(1.0,), name="warmup_linear", **settings):
    optimizer = RAdam([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])
    return optimizer, get_scheduler(name, optimizer, None, 10, settings)


def advance(optimizer, scheduler, steps):
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
    return [float(group["lr"]) for group in optimizer.param_groups]


def test_the_signature_and_the_stock_names_are_those_of_transformers():
    assert list(inspect.signature(get_scheduler).parameters) == list(
        inspect.signature(transformers.get_scheduler).parameters
    )
    assert set(STOCK_SCHEDULES) == {name.value for name in transformers.SchedulerType}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    assert advance(optimizer, get_scheduler("cosine", optimizer, 0, 10), 5) == pytest.approx([0.5])


def test_groups_keep_their_ratio_and_all_zero_groups_follow_the_curve():
    assert advance(*make((0.5, 2.0), peak_lr=4, min_lr=1), 20) == [0.25, 1]
    assert advance(*make((0.0, 0.0), peak_lr=4), 5) == [2, 2]


def test_a_tensor_rate_is_set_in_place():
    rate = torch.tensor(1.0)
    assert advance(*make((rate,)), 5) == [0.5] and rate == 0.5


def test_epochs_and_tokens():
    assert advance(*make(total_steps="2 epochs", steps_per_epoch=2), 1) == [0.75]
    assert advance(*make(total_steps="1M tokens", tokens_per_step="500k"), 1) == [0.5]


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_new_settings_win_in_either_order_of_loading(scheduler_first):
    pair, file = make(), io.BytesIO()
    advance(*pair, 5)
    torch.save([part.state_dict() for part in pair], file)
    file.seek(0)
    resumed = make((0.1,))
    loads = list(zip(resumed, torch.load(file, weights_only=True), strict=True))
    for part, state in reversed(loads) if scheduler_first else loads:
        part.load_state_dict(state)
    assert advance(*resumed, 0) == pytest.approx([0.05]) and advance(*resumed, 1) == pytest.approx([0.04])


def test_mistakes_are_errors():
    optimizer, scheduler = make()
    with pytest.raises(ValueError, match=r"warmup_steps is 3, but .* is 5"):
        get_scheduler("esm2", optimizer, 3, 100, {"warmup_steps": "5%"})
    with pytest.raises(ValueError, match="needs total_steps"):
        get_scheduler("warmup_cosine", optimizer)
    with pytest.raises(ValueError, match="later hf-lr-extras"):
        scheduler.load_state_dict({"format_version": 2})
    with pytest.raises(ValueError, match="taken"):
        register_schedule("cosine")(type("Mine", (Schedule,), {}))
    optimizer.add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(ValueError, match="added after"):
        advance(optimizer, scheduler, 1)


def test_a_users_schedule_may_not_give_a_negative_rate():
    @register_schedule("falling")
    class Falling(Schedule):
        def after_warmup(self, step):
            return 1.0 - step

    with pytest.raises(ValueError, match=r"-1\.0 at step 2"):
        advance(*make(name="falling"), 2)


def test_a_notebook_shows_a_plot():
    assert "<svg" in make()[1]._repr_svg_() and "<svg" in make(name="esm2")[1].curves[0]._repr_svg_()


def combined(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    ours = lambda name="warmup_linear": get_scheduler(name, optimizer, None, 4)  # noqa: E731
    stock = torch.optim.lr_scheduler
    build = {
        "ours second": lambda: stock.SequentialLR(optimizer, [stock.LinearLR(optimizer, 0.25, 1, 4), ours()], [4]),
        "ours first": lambda: stock.SequentialLR(optimizer, [ours(), stock.ExponentialLR(optimizer, 0.5)], [3]),
        "both ours": lambda: stock.SequentialLR(optimizer, [ours("warmup_constant"), ours()], [2]),
        "chained": lambda: stock.ChainedScheduler([ours(), stock.ConstantLR(optimizer, 0.5, 2)]),
    }
    return optimizer, build[kind]()


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("ours second", [0.25, 0.4375, 0.625, 0.8125, 1, 0.75, 0.5]),
        ("ours first", [1, 0.75, 0.5, 1, 0.5, 0.25, 0.125]),
        ("both ours", [1, 1, 1, 0.75, 0.5, 0.25, 0]),
        ("chained", [0.5, 0.75, 1, 0.25, 0, 0, 0]),  # As with LambdaLR, which sets the rate anew at each step.
    ],
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0), "prepare"], ids=str)
def test_in_torchs_combinators_saved_and_loaded_at_every_step(kind, shares, order):
    pair, rates = combined(kind), []
    for _ in shares:
        if order == "prepare":
            Accelerator(cpu=True).prepare(*pair)
        else:
            states, pair = copy.deepcopy([part.state_dict() for part in pair]), combined(kind)
            for index in order:
                pair[index].load_state_dict(states[index])
        rates += advance(*pair, 0)
        advance(*pair, 1)
    assert rates == pytest.approx([share * 1e-3 for share in shares], rel=1e-12, abs=0)
