"""What a user should hear about a schedule before a run."""

from hf_lr_extras.radam.coefficients import rectification
from hf_lr_extras.trainer.recipe import Recipe


def radam_beta2(recipe: Recipe) -> float | None:
    return recipe.flags.adam_beta2 if recipe.flags.optim in ("radam", "radam_8bit") else None


def cautions(outline: list[tuple[int, str]], steps: int, beta2: float | None) -> list[str]:
    """The ways in which a run of ``steps`` updates is too short for its schedule, or for RAdam with ``beta2``."""
    found = []
    reached = [label for start, label in outline if start < steps]
    ahead = outline[len(reached) :]
    if ahead and reached[-1].endswith("warm-up"):
        found.append(f"The run ends at step {steps:,}, inside its warm-up, which lasts until step {ahead[0][0]:,}.")
    elif missed := [(start, label) for start, label in ahead if "floor" not in label and "cycle" not in label]:
        start, label = next((stage for stage in missed if stage[1].endswith("decay")), missed[0])
        found.append(f"The run ends at step {steps:,} and never reaches its {label}, which starts at step {start:,}.")
    if beta2 is not None and (r := rectification(steps, beta2) or 0) < 0.5:
        state = (
            f"reaches only {r:.0%} of the scheduled rate" if r else "never gets past its first, momentum-SGD updates"
        )
        found.append(f"In {steps:,} steps, RAdam with adam_beta2 {beta2} {state}. Train longer or change adam_beta2.")
    return found
