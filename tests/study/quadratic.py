"""Loss curves with a known truth that owes nothing to our law: the exact expected loss of SGD on a noisy quadratic."""

import json

import numpy as np

CURVATURES = np.geomspace(1e-4, 1, 60)


def wsd_rates(peak, steps, decay_share=0.2, warmup=20):
    return np.interp(np.arange(steps), [0, warmup, steps * (1 - decay_share), steps], [0, peak, peak, 0])


def true_loss(rates):
    """After each update. A direction's squared error shrinks by ``(1 - step h)^2``, and gains gradient noise."""
    errors, losses = 0.15 * CURVATURES**0.5, []
    for step in 100 * rates:
        errors = (1 - step * CURVATURES) ** 2 * errors + 0.15 * (step * CURVATURES) ** 2 * CURVATURES**0.5
        losses.append(2 + errors.sum())
    return np.array(losses)


def write_table(path, rates, losses=None, every=20, metric="eval_loss", step_scale=1, rate_scale=1):
    """The metric is logged at ``every`` steps, and the rate at least every 10."""
    losses = true_loss(rates) if losses is None else losses
    rows = [f"step,learning_rate,{metric}", "0,0,"]
    for step in range(min(every, 10), len(rates) + 1, min(every, 10)):
        rate = rates[step] if step < len(rates) else 2 * rates[-1] - rates[-2]
        loss = "" if step % every else f"{losses[step - 1]:.6f}"
        rows.append(f"{step * step_scale},{max(rate, 0) * rate_scale:.10g},{loss}")
    path.write_text("\n".join(rows) + "\n")
    return str(path)


def write_sweep(folder, peaks=(1e-3, 2e-3, 4e-3), **options):
    folder.mkdir(exist_ok=True)
    return [write_table(folder / f"{peak}.csv", wsd_rates(peak, 1000), **options) for peak in peaks]


def write_folder(folder, peak, steps_per_epoch=None):
    """A Trainer's folder that holds only the logs of a run of 1,000 steps."""
    rates = wsd_rates(peak, 1000)
    losses = true_loss(rates)
    history = [{"step": s, "learning_rate": rates[s - 1], "eval_loss": losses[s - 1]} for s in range(10, 1001, 10)]
    if steps_per_epoch:
        history = [entry | {"epoch": entry["step"] / steps_per_epoch} for entry in history]
    folder.mkdir()
    state = {"global_step": 1000, "max_steps": 1000, "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder
