import pytest
import transformers

from hf_lr_extras.cli import main
from tests.helpers import StopAt, make_trainer, same_weights

CURVES = [
    {"lr_scheduler_type": "esm2", "optim": "radam"},
    {"lr_scheduler_type": "cosine"},
    {"lr_scheduler_type": "warmup_cosine", "optim": "muon", "lr_groups": {"embeddings": 0.1}},
]


def trained(folder, resume=None, stop=None, **flags):
    trainer = make_trainer(folder, **{"learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 3} | flags)
    if stop:
        trainer.add_callback(StopAt(stop))
    trainer.train(resume and str(resume))
    return trainer


@pytest.mark.parametrize("flags", CURVES, ids=str)
@pytest.mark.parametrize(("length", "steps"), [(4, 4), ("1 epoch", 5), ("50%", 3)])
def test_every_group_goes_from_the_checkpoints_rate_straight_to_zero(tmp_path, flags, length, steps):
    at_checkpoint = trained(tmp_path / "parent", **flags).rates.groups[6]
    cooled = trained(tmp_path / "cooled", tmp_path / "parent/checkpoint-6", cooldown=length, **flags)
    assert cooled.state.global_step == 6 + steps
    for done, rates in zip(range(steps), cooled.rates.groups, strict=True):
        assert rates == pytest.approx([rate * (1 - done / steps) for rate in at_checkpoint])


def test_a_checkpoint_of_the_stock_trainer_cools_down(tmp_path):
    parent = trained(tmp_path / "parent", classes=(transformers.Trainer, transformers.TrainingArguments))
    cooled = trained(tmp_path / "cooled", tmp_path / "parent/checkpoint-3", cooldown=2)
    assert cooled.rates.first == pytest.approx([parent.rates.first[3], parent.rates.first[3] / 2])


@pytest.mark.parametrize("flags", CURVES, ids=str)
def test_the_same_program_continues_a_stopped_cooldown_exactly(tmp_path, flags):
    trained(tmp_path / "parent", **flags)
    start = tmp_path / "parent/checkpoint-6"
    whole = trained(tmp_path / "whole", start, cooldown=8, **flags)
    trained(tmp_path / "broken", start, stop=10, cooldown=8, **flags)
    resumed = trained(tmp_path / "broken", tmp_path / "broken/checkpoint-10", cooldown=8, **flags)
    assert resumed.rates.groups == whole.rates.groups[4:] and same_weights(resumed.model, whole.model)


def test_a_cooldown_does_not_cost_the_run_its_later_checkpoints(tmp_path):
    trained(tmp_path)
    with pytest.raises(ValueError, match=r"would abandon .*checkpoint-10"):
        trained(tmp_path, tmp_path / "checkpoint-3", cooldown=2, save_total_limit=1)


def test_preview_shows_the_rates_of_a_cooldown(tmp_path):
    trained(tmp_path / "parent", **CURVES[0])
    cooled = trained(tmp_path / "cooled", tmp_path / "parent/checkpoint-6", cooldown=4, **CURVES[0])
    for words in ([f"{tmp_path}/parent/checkpoint-6", "--cooldown=4"], [f"{tmp_path}/cooled/checkpoint-9"]):
        main(["preview", *words, f"--output={tmp_path}/rates.csv"])
        rates = [float(row.split(",")[1]) for row in (tmp_path / "rates.csv").read_text().splitlines()[1:]]
        assert rates[6:10] == pytest.approx(cooled.rates.first)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"cooldown": 4}, "starts from a checkpoint"), ({"max_steps": "2 hours"}, "only .*pretrain")],
)
def test_what_the_trainer_cannot_do_is_refused(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        trained(tmp_path, **flags)
