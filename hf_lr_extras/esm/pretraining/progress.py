"""Progress as lines that a person reads. Trackers still get every figure."""

from typing import Any

from tqdm import tqdm
from transformers import ProgressCallback, TrainerCallback


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def describe(logs: dict[str, Any], step: int, steps: int) -> str | None:
    if "loss" in logs:
        return (
            f"step {step:,}/{steps:,}  loss {logs['loss']:.3f}  perplexity {logs['perplexity']:.4g}  "
            f"rate {logs['learning_rate']:.2e}  {logs['tokens_per_second']:,} tokens/s"
            + (f"  {duration(logs['seconds_left'])} left" if step < steps else "")
        )
    if "eval_loss" not in logs:
        return None
    line = (
        f"step {step:,}  validation loss {logs['eval_loss']:.4f}  perplexity {logs['eval_perplexity']:.4g} "
        f"({logs['eval_no_context_perplexity']:.4g} without context)"
    )
    for key, loss in logs.items():
        if key.endswith("_loss") and key != "eval_loss":
            line += f"  {key.removeprefix('eval_').removesuffix('_loss')} {loss:.4f}"
    return line + (f"  Spearman {logs['eval_spearman']:.3f}" if "eval_spearman" in logs else "")


class Lines(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if (
            state.is_world_process_zero
            and state.max_steps
            and (line := describe(logs, state.global_step, state.max_steps))
        ):
            tqdm.write(line)


class Bar(ProgressCallback):
    def on_log(self, *_: Any, **__: Any) -> None:
        """``Lines`` writes above the bar."""
