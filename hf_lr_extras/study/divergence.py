"""Telling from a run's logs that it diverged."""

from dataclasses import replace

import numpy as np

from hf_lr_extras.study.run_log import RunLog, Series


def with_divergence(run: RunLog) -> RunLog:
    """The run with its ``divergence`` filled in, and NaN for the losses that the stock Trainer logged as 0."""
    if "loss" in run.series:
        run = replace(run, series=run.series | {"loss": _loss_with_nan_restored(run)})
    if (step := _first_broken_step(run)) is not None:
        return replace(run, divergence=f"its loss or gradient is not finite from step {step:,} on")
    # A validation loss also climbs when a model overfits, so the training loss decides where it was logged.
    loss = run.finite("loss" if "loss" in run.series else "eval_loss")
    if len(loss.values) > 1:
        levels = loss.smoothed()
        lowest, last = min(levels.min(), loss.values[0]), levels[-1]
        gain = loss.values[0] - lowest
        if lowest > 0 and last - lowest > max(gain / 2, lowest / 4, 5 * _noise_before_rise(loss)):
            return replace(run, divergence=f"its loss rose from {lowest:.4g} to {last:.4g}")
    return run


def _noise_before_rise(loss: Series) -> float:
    """A diverged loss jumps about, so its noise is measured where it is lower than its median."""
    return loss.where(loss.values <= np.median(loss.values)).noise()


def _loss_with_nan_restored(run: RunLog) -> Series:
    """The stock Trainer leaves NaN losses out of the mean that it logs, which comes to 0 when all of them are NaN."""
    steps, values = run.series["loss"]
    last_working_step = max(steps[values != 0].max(initial=0), run.finite("grad_norm").steps.max(initial=0))
    return Series(steps, np.where(steps > last_working_step, np.nan, values))


def _first_broken_step(run: RunLog) -> int | None:
    """The first step of the non-finite values with which the logs end."""
    last_working_step = max(run.finite(name).steps.max(initial=-1) for name in ("grad_norm", "eval_loss"))
    broken_steps: list[int] = []
    for name in ("loss", "eval_loss", "grad_norm"):
        steps = run.logged(name).steps
        tail = steps[steps > max(last_working_step, run.finite(name).steps.max(initial=-1))]
        if name != "grad_norm" or len(tail) > 1 or _applies_every_gradient(run):
            broken_steps += tail.tolist()
    return min(broken_steps, default=None)


def _applies_every_gradient(run: RunLog) -> bool:
    """Whether one non-finite gradient ruins the weights. A loss scaler skips that step, and so does our Trainer."""
    has_our_flags = "optimizer_config" in run.settings
    return run.settings.get("fp16") is False and not has_our_flags
