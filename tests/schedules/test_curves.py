"""The curves against the original implementations and the formulas."""

import json
import math
from fractions import Fraction

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_lr_extras import get_scheduler
from hf_lr_extras.schedules import Run, make_schedule
from hf_lr_extras.schedules.plot import trace
from tests.helpers import ROOT, read_json


def curve(name, steps=None, peak=1.0, **settings):
    return make_schedule(name, **settings).resolve(Run(peak, steps, steps_per_epoch=50, tokens_per_step=1000))


@pytest.mark.parametrize("case", read_json(ROOT, "tests/data/schedules.json"), ids=lambda case: case["name"])
def test_reference_rates(case):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=case["optimizer_lr"])
    scheduler = get_scheduler(case["name"], optimizer, scheduler_specific_kwargs=case["kwargs"])
    for step, rate in zip(case["steps"], case["lr"], strict=True):
        scheduler.load_state_dict({**scheduler.state_dict(), "last_epoch": step})
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("name", "settings", "rates"),
    [
        ("linear_ramp_to_constant", {"learning_rate": 2, "num_ramp_steps": 4}, {0: 0, 1: 0.5, 4: 2, 99: 2}),
        (
            "linear_ramp_to_cosine",
            {"learning_rate": 3, "final_learning_rate": 1, "num_ramp_steps": 2, "final_num_steps": 8},
            {0: 0, 1: 1.5, 2: 3, 4: 2.5, 5: 2, 8: 1, 99: 1},
        ),
        (
            "piecewise_constant",
            {"learning_rate_boundaries": [4, "1 epoch"], "learning_rate_values": [2, 5, 0], "warmup_steps": 2},
            {0: 0, 1: 1, 3: 2, 4: 5, 49: 5, 50: 0},
        ),
        ("esm2", {"max_lr": 7, "last_epoch": -1, "verbose": False, "on_use": False}, {0: 1, 99: 1}),
        ("warmup_linear", {"warmup_steps": "7%"}, {5: 6 / 7, 6: 1, 100: 0}),
        ("warmup_linear", {"warmup_steps": "2500 tokens", "total_steps": "1_3"}, {0: 1 / 3, 8: 0.5, 13: 0}),
        ("warmup_cosine", {"warmup_steps": 400}, {99: 0.25}),
        ("wsd", {"warmup_steps": 4}, {0: 0, 1: 0.25, 4: 1, 80: 1, 85: 0.75, 99: 0.05, 100: 0, 200: 0}),
        ("wsd", {"warmup_steps": 90}, {45: 0.5, 90: 1, 95: 0.5}),
        ("wsd", {"warmup_steps": "49.5%", "decay_steps": "50.5%"}, {50: 1, 75: 0.5}),
        ("wsd", {"total_steps": 50, "shape": "sqrt", "min_lr": 0.5}, {40: 1, 49: 1 - 0.9**0.5 / 2, 50: 0.5}),
    ],
)
def test_values_from_the_formulas(name, settings, rates):
    schedule = curve(name, 100, **settings)
    assert {step: schedule(step) for step in rates} == pytest.approx(rates, rel=1e-12)


@pytest.mark.parametrize(("shape", "stock_shape"), [("linear", "linear"), ("sqrt", "1-sqrt"), ("cosine", "cosine")])
def test_wsd_decays_as_the_schedule_of_transformers_does(shape, stock_shape):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    stock = transformers.get_wsd_schedule(optimizer, 0, 30, 100, decay_type=stock_shape, min_lr_ratio=0.1)
    ours = curve("wsd", 100, decay_steps="30%", shape=shape, min_lr=0.1)
    assert list(map(ours, range(110))) == pytest.approx(list(map(stock.lr_lambdas[0], range(110))), rel=1e-12)


@pytest.mark.parametrize(("decay_steps", "warmup"), [(None, 10), ("95%", 5), ("100%", 0)])
def test_a_default_warmup_leaves_room_for_the_decay_of_wsd(decay_steps, warmup):
    schedule = make_schedule("wsd", decay_steps=decay_steps).resolve_continuing(Run(1.0, 100), default_warmup=10)
    assert schedule.warmup_steps == warmup


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(None, (2000, 500_000, 5_000_000)), (1000, (100, 100, 1000)), (50_000, (2000, 5000, 50_000))],
)
def test_esm2_defaults_scale_with_the_run(steps, expected):
    schedule = curve("esm2", steps)
    assert (schedule.warmup_steps, schedule.decay_start, schedule.total_steps, schedule.min_lr) == (*expected, 0.1)


@pytest.mark.parametrize(
    ("steps", "growth"), [(10, "1.1"), (1, "3"), (7, "10"), (1000, "0.9"), (1024, "0.5"), (1000, "0.1"), (3, "1.01")]
)
def test_restarts_land_on_their_exact_step(steps, growth):
    schedule = curve("tanh_restarts", cycle_steps=steps, cycle_growth=growth, cycle_decay=0.9, min_lr=0.25)
    start, length, index = Fraction(0), Fraction(steps), 0

    def expected(done):
        return 0.9**index * (0.25 + 0.75 * (1 - math.tanh(-6 + 10 * float(done))) / 2)

    while start < 10**12 and length >= 1 and index < 300:
        for step in (math.ceil(start), math.ceil(start + length) - 1):
            assert schedule(step) == pytest.approx(expected((step - start) / length), rel=1e-9)
        start, length, index = start + length, length * Fraction(growth), index + 1
    if length < 1:
        assert schedule(math.ceil(start)) == schedule(10**12) == pytest.approx(0.25 * 0.9**index, rel=1e-12)


def test_sequence_carries_the_rate_and_one_phase_takes_the_rest():
    schedule = curve(
        "sequence",
        100,
        phases=[
            {"name": "warmup_linear", "total_steps": 80, "length": 40},
            {"name": "esm2", "init_lr": "previous", "peak_lr": 2, "warmup_steps": 10, "decay_start": 50},
            {"name": "warmup_linear", "lr_max": "previous", "length": "10%"},
        ],
    )
    rates = {0: 1, 20: 0.75, 40: 0.5, 45: 1.25, 89: 2, 90: 2, 95: 1, 100: 0, 500: 0}
    assert {step: schedule(step) for step in rates} == pytest.approx(rates, rel=1e-12)


def test_a_phase_after_a_whole_cycle_starts_from_its_trough():
    phases = [
        {"name": "tanh_restarts", "cycle_steps": 10, "length": 10},
        {"name": "warmup_constant", "peak_lr": "previous"},
    ]
    assert curve("sequence", phases=phases)(10) == pytest.approx((1 - math.tanh(3)) / 2)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("esm", {}, "Did you mean 'esm2'"),
        ("esm2", {"warmup_step": 5}, "Did you mean 'warmup_steps'"),
        ("esm2", {"peak_lr": 1, "max_lr": 1}, "peak_lr and max_lr"),
        ("esm2", {"peak_lr": -1}, "peak_lr is -1"),
        ("esm2", {"peak_lr": "nan"}, "peak_lr: 'nan' is not a finite"),
        ("esm2", {"peak_lr": True}, "peak_lr: True"),
        ("esm2", {"min_lr": 2}, "min_lr .* greater than peak_lr"),
        ("esm2", {"warmup_steps": 20, "decay_start": "10%"}, "warmup_steps .* greater than decay_start"),
        ("esm2", {"warmup_steps": 1.0}, 'write 1 for one step or "100%"'),
        ("esm2", {"warmup_steps": 2.5}, "not a whole number"),
        ("esm2", {"warmup_steps": -1}, "warmup_steps: -1 is not a length"),
        ("esm2", {"last_epoch": 5}, "last_epoch must be -1"),
        ("warmup_cosine", {"decay_step": 0}, "decay_step"),
        ("wsd", {"shape": "sqr"}, "Did you mean 'sqrt'"),
        ("wsd", {"warmup_steps": 30, "decay_steps": "80%"}, r"decay_steps \(80\) do not fit in total_steps"),
        ("tanh_restarts", {}, "cycle_steps is required"),
        ("tanh_restarts", {"cycle_steps": 5, "lb": 5}, "lb"),
        ("piecewise_constant", {"boundaries": [5, "5%"], "values": [1, 2, 3]}, "rise strictly"),
        ("piecewise_constant", {"boundaries": [5], "values": [1]}, "one entry more"),
        ("sequence", {"phases": [{"name": "esm2", "peak_lr": "previous"}]}, "first phase"),
        ("sequence", {"phases": [{"name": "esm2"}, {"name": "esm2"}]}, "needs a length"),
        ("sequence", {"phases": [{"name": "esm2"}, {"name": "esm2", "length": 100}]}, "leave none"),
        ("sequence", {"phases": [{"name": "esm2", "min_rl": 0}]}, "phases.0: esm2: .*Did you mean 'min_lr'"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        curve(name, 100, **settings)


@pytest.mark.parametrize(
    ("length", "needs"), [("10%", "max_steps"), ("1 epoch", "steps per epoch"), ("1B tokens", "tokens_per")]
)
def test_a_length_that_cannot_be_worked_out_says_what_it_needs(length, needs):
    with pytest.raises(ValueError, match=needs):
        make_schedule("esm2", warmup_steps=length).resolve(Run(1.0))


@st.composite
def simple(draw, longest=10**12):
    peak, share = draw(st.floats(1e-9, 10)), st.floats(0, 1)
    warmup, decay, total = sorted(draw(st.lists(st.integers(0, longest), min_size=3, max_size=3)))
    floor, some = peak * draw(share), st.integers(1, longest)
    boundaries = sorted(draw(st.sets(some, max_size=4)))
    falling = {"min_lr": floor, "total_steps": total}
    own = {
        "esm2": {**falling, "decay_start": decay, "init_lr": peak * draw(share)},
        "warmup_constant": {"warmup_factor": draw(share)},
        "warmup_cosine": {**falling, "decay_step": draw(some), "warmup_factor": draw(share)},
        "warmup_linear": falling,
        "linear_ramp_to_constant": {},
        "linear_ramp_to_cosine": falling,
        "wsd": {**falling, "decay_steps": total - decay, "shape": draw(st.sampled_from(["linear", "sqrt", "cosine"]))},
        "piecewise_constant": {"boundaries": boundaries, "values": [peak, *(peak * draw(share) for _ in boundaries)]},
        "tanh_restarts": {
            "min_lr": floor,
            "cycle_steps": draw(some),
            "cycle_growth": draw(st.sampled_from([1, 1 - 1e-12, 1 + 1e-12]) | st.floats(1e-3, 1000)),
            "cycle_decay": draw(st.floats(1e-3, 1)),
            "max_cycles": draw(st.just(0) | st.integers(0, 10**9)),
        },
    }
    name = draw(st.sampled_from([*own, "tanh_restarts", "tanh_restarts"]))
    return {"name": name, "peak_lr": peak, "warmup_steps": warmup, **own[name]}


def any_schedule(longest=10**12):
    phase = st.builds(lambda settings, length: {**settings, "length": length}, simple(longest), st.integers(1, longest))
    return simple(longest) | st.builds(
        lambda phases: {"name": "sequence", "phases": phases}, st.lists(phase, min_size=1, max_size=3)
    )


@given(any_schedule(), st.lists(st.integers(0, 10**12), max_size=10))
def test_finite_bounded_and_unchanged_by_a_save(settings, steps):
    schedule = curve(**settings)
    loaded = make_schedule(**json.loads(json.dumps(schedule.to_dict())))
    assert loaded == schedule and hash(loaded) == hash(schedule)
    edges = [max(start + offset, 0) for start, _ in schedule.outline() for offset in (-1, 0) if start <= 10**12]
    for step in [*steps, *edges, 10**12]:
        assert 0 <= schedule(step) == loaded(step) <= schedule.peak_lr * (1 + 1e-12)
        if settings["name"] not in ("tanh_restarts", "sequence") and step >= schedule.warmup_steps:
            assert schedule(step) >= settings.get("min_lr", 0)


@given(any_schedule(longest=300))
def test_a_trace_keeps_the_extremes_of_every_column(settings):
    schedule = curve(**settings)
    points = dict(trace(schedule, 2000, 4))
    for start in range(0, 2000, 500):
        every = [schedule(step) for step in range(start, start + 501)]
        kept = [rate for step, rate in points.items() if start <= step <= start + 500]
        # Cycles of fractional length start and end a little differently each time.
        exact = "tanh_restarts" not in str(settings) or settings.get("cycle_growth") == 1
        assert [min(kept), max(kept)] == pytest.approx(
            [min(every), max(every)], abs=0 if exact else 0.1 * schedule.peak_lr
        )


def test_an_unresolved_schedule_survives_a_save_and_is_frozen():
    phases = [{"name": "esm2", "length": "2 epochs", "on_use": False}, {"name": "esm2", "warmup_lr_init": "previous"}]
    schedule = make_schedule("sequence", phases=phases)
    assert make_schedule(**schedule.to_dict()).resolve(Run(1.0, 50, 5)) == schedule.resolve(Run(1.0, 50, 5))
    with pytest.raises(ValueError, match="frozen"):
        schedule.peak_lr = 1
