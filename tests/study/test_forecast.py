"""``forecast()`` against curves whose truth is known."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from hf_lr_extras import forecast
from hf_lr_extras.schedules import make_schedule
from hf_lr_extras.study.forecasting.law import Parameters, loss_along
from tests.helpers import make_trainer
from tests.study.quadratic import true_loss, write_folder, write_sweep, write_table, wsd_rates

LONG = wsd_rates(2e-3, 3000, 0.6)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("sweep"))


@pytest.fixture(scope="module")
def fit(sweep):
    return forecast(sweep)


def final_width(fit, rates=LONG):
    _, low, high = fit.predict(rates)
    return high[-1] - low[-1]


def test_the_law_solves_its_differential_equations():
    values = {"level": 1, "progress_gain": 0.2, "data_gain": 0.03, "a": 0.5, "speed_power": 0.9, "harm": 0.4}
    values |= {"growth": 20, "shrinkage": 3, "norm_power": 0.5, "head_start": 0.1}
    p = Parameters(**values, noise_size=0.5, noise_power=0.7, noise_speed=4, noise_tilt=0.2)
    speeds = 5.0 ** np.arange(-2, 3)
    norm_at_peak = 20 / 3 + (1 - 20 / 3) * np.exp(-3)

    def slopes(time, state):
        norm, _, *noise = state
        rate = 1 - time / 2
        effective = rate / (norm / norm_at_peak) ** 0.5
        fading = 4 * speeds * effective * (effective**0.7 - np.array(noise))
        return [20 * rate**2 - 3 * rate * norm, effective**0.9 / 1.4, *fading]

    _, progress, *noise = solve_ivp(slopes, (0, 1.5), [1, 0.1, 0, 0, 0, 0, 0], rtol=1e-9, atol=1e-12).y[:, -1]
    power_laws = 0.4 * (progress**-0.5 - 1) + 0.06 * (1.6**-0.5 - 1)
    expected = 1 + power_laws + 0.5 * np.average(noise, weights=speeds**0.2)
    times = (np.arange(30_000) + 0.5) / 20_000
    assert loss_along(p, np.full(30_000, 1 / 20_000), 1 - times / 2)[-1] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("peak", "decay_share"), [(1e-3, 0.95), (2e-3, 0.2), (3e-3, 0.4), (4e-3, 0.6)])
def test_other_schedules_at_three_times_the_length(fit, peak, decay_share):
    rates = wsd_rates(peak, 3000, decay_share)
    curve, truth = fit.predict(rates), true_loss(rates)  # The four final losses are 0.05 apart.
    assert np.abs(curve.loss - truth)[100:].mean() < 0.005
    assert curve.low[-1] < truth[-1] < curve.high[-1] < curve.low[-1] + 0.025
    assert np.isfinite(curve).all() and (curve.low <= curve.loss).all() and (curve.loss <= curve.high).all()


def test_the_recommendation_is_as_good_as_the_best_of_a_grid(fit, caplog):
    flags = fit.recommend(max_steps=3000)
    grid = [true_loss(wsd_rates(peak, 3000, share))[-1] for peak in (2e-3, 4e-3) for share in (0.1, 0.3, 0.6, 0.9)]
    assert true_loss(fit.rates(flags))[-1] < min(grid) + 0.001
    assert (flags["learning_rate"], flags["warmup_steps"], flags["max_steps"]) == (4e-3, 20, 3000)
    assert "Next, make a run of 1,000 steps with --lr_scheduler_type wsd --learning_rate 0.008" in caplog.text


@pytest.mark.parametrize(
    ("name", "warmup"),
    [(None, 0), ("linear", 3), ("cosine", 3), ("constant", 3), ("constant_with_warmup", 3), ("esm2", 3), ("esm2", 0)],
)
def test_flags_are_forecast_with_the_rates_that_a_trainer_uses(fit, tmp_path, name, warmup):
    flags = fit.recommend(max_steps=12)
    if name:
        flags |= {"lr_scheduler_type": name, "lr_scheduler_kwargs": {}, "warmup_steps": warmup}
    trainer = make_trainer(tmp_path, **flags)
    trainer.train()
    assert fit.rates(flags) == pytest.approx(trainer.rates.first, rel=1e-9)


def test_a_schedule_or_a_function_is_forecast_as_its_rates(fit):
    schedule = make_schedule("wsd", peak_lr=2e-3, warmup_steps=20, decay_steps="60%")
    for given in (schedule, lambda step: LONG[step]):
        np.testing.assert_allclose(fit.predict(given, 3000), fit.predict(LONG), atol=1e-4)


def test_the_scale_of_rates_and_steps_does_not_matter(fit, tmp_path):
    scaled = forecast(write_sweep(tmp_path, step_scale=100, rate_scale=0.005))
    curve = scaled.predict(wsd_rates(1e-5, 300_000, 0.6, warmup=2000))
    np.testing.assert_allclose(np.array(curve)[:, -1], np.array(fit.predict(LONG))[:, -1], atol=1e-3)
    assert scaled.recommend(300_000)["learning_rate"] == 2e-5


def test_ten_evaluations_a_run_are_enough(tmp_path):
    curve = forecast(write_sweep(tmp_path, every=100)).predict(LONG)
    assert curve.low[-1] < true_loss(LONG)[-1] < curve.high[-1] < curve.low[-1] + 0.04


def test_a_noisy_training_loss_is_enough_and_a_spike_does_not_move_it(tmp_path):
    finals = []
    for spike in (0, 5):
        tables, random = [], np.random.default_rng(0)
        for peak in (1e-3, 2e-3, 4e-3):
            rates = wsd_rates(peak, 1000)
            losses = true_loss(rates) + random.normal(0, 0.03, 1000) + spike * (np.arange(1000) == 700)
            tables.append(write_table(tmp_path / f"{peak}.csv", rates, losses, every=1, metric="loss"))
        loss, low, high = (each[-1] for each in forecast(tables).predict(LONG))
        assert low < true_loss(LONG)[-1] < high < low + 0.1  # One logged value has a 90% range of 0.1.
        finals.append(loss)
    assert finals[1] == pytest.approx(finals[0], abs=0.003)


def test_a_plateau_that_noisy_runs_cannot_rule_out_is_within_the_range(tmp_path):
    def loss(rates):  # It flattens exponentially, which no power law does.
        return 2.65 + 0.1 * np.exp(-np.cumsum(rates**0.3) / 60) + true_loss(rates) / 10 + 5 * rates

    tables, random = [], np.random.default_rng(0)
    for peak in (1e-3, 2e-3, 4e-3):
        rates = wsd_rates(peak, 1000)
        tables.append(write_table(tmp_path / f"{peak}.csv", rates, loss(rates) + random.normal(0, 0.003, 1000), 50))
    forecast_loss, low, high = (each[-1] for each in forecast(tables).predict(LONG))
    assert low < loss(LONG)[-1] < high and high - forecast_loss > 1.5 * (forecast_loss - low)


def test_a_model_that_was_trained_before_is_forecast_too(tmp_path):
    def fine_tuned_loss(rates):
        return true_loss(np.r_[np.full(300, 2e-4), rates])[300:]

    sweep = {peak: wsd_rates(peak, 200, 0.9, warmup=10) for peak in (1e-4, 2e-4, 5e-4)}
    tables = [write_table(tmp_path / f"{peak}.csv", each, fine_tuned_loss(each)) for peak, each in sweep.items()]
    rates = wsd_rates(5e-4, 600, 0.9, warmup=10)
    assert forecast(tables).predict(rates).loss[-1] == pytest.approx(fine_tuned_loss(rates)[-1], abs=0.015)


def test_a_peak_that_does_lasting_harm_is_not_recommended(tmp_path):
    tables = []
    for peak in (1e-3, 2e-3, 4e-3):
        rates = wsd_rates(peak, 1000)
        tables.append(write_table(tmp_path / f"{peak}.csv", rates, true_loss(rates) + 0.08 * (peak / 4e-3) ** 3))
    assert forecast(tables).recommend(3000)["learning_rate"] < 3e-3


def test_the_range_widens_where_the_runs_say_less(fit, sweep, caplog):
    usual = final_width(fit)
    assert final_width(fit, wsd_rates(2e-3, 300_000)) > 3 * usual
    assert final_width(fit, wsd_rates(2e-2, 3000)) > 2 * usual
    one_run = forecast(sweep[1])
    assert final_width(one_run) > 2 * usual
    assert one_run.recommend(30_000)["learning_rate"] == 2e-3
    assert "one peak rate" in caplog.text and "30 times the longest run" in caplog.text


def test_a_copy_of_a_run_is_no_further_evidence(sweep, tmp_path, caplog):
    checkpoint = write_table(tmp_path / "checkpoint.csv", wsd_rates(2e-3, 1000)[:600])
    assert final_width(forecast([checkpoint, sweep[1]])) == final_width(forecast(sweep[1]))
    assert "checkpoint.csv is left out, since" in caplog.text


def test_runs_that_disagree_with_each_other_widen_the_range(fit, sweep, tmp_path, caplog):
    rates = wsd_rates(3e-3, 1000)
    confused = forecast([*sweep, write_table(tmp_path / "odd.csv", rates, true_loss(rates) + 0.05)])
    assert max(test.mean_error for test in confused.backtests) > 0.04
    assert final_width(confused) > 4 * final_width(fit)
    confused.recommend(3000)
    assert "the ranking is uncertain" in caplog.text


def test_more_epochs_than_the_runs_made_widen_the_range_upwards(tmp_path, caplog):
    fit = forecast([write_folder(tmp_path / str(peak), peak, steps_per_epoch=500) for peak in (1e-3, 2e-3, 4e-3)])
    loss, low, high = (each[-1] for each in fit.predict(LONG))
    assert high - loss > 2 * (loss - low)
    assert fit.recommend("6 epochs")["max_steps"] == 3000
    assert "are 6 epochs, and the runs made 2" in caplog.text


@pytest.mark.parametrize("ending", [np.nan, 9.0])
def test_a_diverged_run_is_left_out_and_bounds_the_peak(sweep, tmp_path, caplog, ending):
    rates = wsd_rates(3e-3, 1000)
    losses = np.where(np.arange(1000) < 500, true_loss(rates) - 0.1, ending)
    fit = forecast([*sweep, write_table(tmp_path / "bad.csv", rates, losses)])
    assert "bad.csv is left out, since it diverged" in caplog.text
    assert fit.recommend(3000)["learning_rate"] == 2e-3 and "--learning_rate 0.0024" in caplog.text
    assert fit.predict(wsd_rates(3e-3, 3000)).high[-1] == np.inf


@pytest.mark.parametrize(
    ("rates", "change", "every", "message"),
    [
        (wsd_rates(1e-3, 1000), lambda loss: loss, 200, "too few values of eval_loss"),
        (wsd_rates(1e-3, 1000, 1e-9)[:900], lambda loss: loss, 20, "cannot tell what a decay gains.*wsd"),
        (wsd_rates(1e-3, 1000), lambda loss: loss + np.linspace(0, 0.6, 1000) ** 2, 20, "rises from .* overfits"),
        (wsd_rates(1e-3, 1000), lambda loss: np.full(1000, 2.0), 20, "does not fall"),
        (wsd_rates(1e-3, 1000), lambda loss: np.random.default_rng(0).normal(2, 0.1, 1000), 5, "does not fall"),
        (wsd_rates(1e-3, 1000), lambda loss: loss * np.nan, 20, "diverged.*No run is left"),
    ],
)
def test_runs_that_cannot_tell_are_refused(tmp_path, rates, change, every, message):
    with pytest.raises(ValueError, match=message):
        forecast([write_table(tmp_path / "run.csv", rates, change(true_loss(rates)), every)])


@pytest.mark.parametrize(
    ("file", "first", "second", "message"),
    [
        ("config.json", {"hidden_size": 16}, {"hidden_size": 32}, "model.hidden_size: 16 in .*a, and 32 in .*b"),
        ("run.json", {"data": "6447"}, {"data": "6db0"}, r"data \(its digest\)"),
    ],
)
def test_runs_of_another_model_or_data_are_refused(tmp_path, file, first, second, message):
    for name, content in (("a", first), ("b", second)):
        (write_folder(tmp_path / name, 1e-3) / file).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"must share model, data and batch, but differ in {message}"):
        forecast([tmp_path / "a", tmp_path / "b"])


def test_runs_of_another_batch_are_refused(tmp_path):
    for name, accumulated in (("a", 1), ("b", 2)):
        logs = {"logging_strategy": "steps", "logging_steps": 1, "save_strategy": "steps"}
        make_trainer(tmp_path / name, gradient_accumulation_steps=accumulated, **logs).train()
    with pytest.raises(ValueError, match=r"batch \(examples a step\): 4 in .*a, and 8 in"):
        forecast([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "1 to 10,000,000 steps, not 0"),
        (([1e-3, -1e-3],), "not negative"),
        (([1e-3, np.nan],), "finite"),
        (("cosine", 100), "a mapping of training flags"),
        ((LONG, 100), "3,000 rates are given"),
        ((lambda step: 1e-3,), "give max_steps"),
        ((lambda step: 1e-3, 10**12), "1 to 10,000,000 steps"),
        ((make_schedule("wsd"), 100), "needs a peak_lr"),
        (({"lr_scheduler_type": "wsd", "max_steps": 100},), "needs a learning_rate"),
    ],
)
def test_bad_schedules_are_named(fit, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit.predict(*arguments)


def test_the_command_imports_no_torch(sweep):
    program = "import sys; from hf_lr_extras.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "forecast", *sweep, "--max_steps=3000"], check=True)
