"""What a user should hear about a plan before a run."""

from hf_lr_extras.plan import stock
from hf_lr_extras.plan.plan import Plan


def cautions(plan: Plan, steps: int) -> list[str]:
    """The ways in which a run of ``steps`` updates is too short for its schedule or its optimizer."""
    found, outline = [], [] if plan.record.cooldown else plan.outline()
    reached = [label for start, label in outline if start < steps]
    ahead = outline[len(reached) :]
    if ahead and reached and reached[-1].endswith("warm-up"):
        found.append(f"The run ends at step {steps:,}, inside its warm-up, which lasts until step {ahead[0][0]:,}.")
    elif missed := [(start, label) for start, label in ahead if "floor" not in label and "cycle" not in label]:
        start, label = next(((start, label) for start, label in missed if label.endswith("decay")), missed[0])
        found.append(f"The run ends at step {steps:,} and never reaches its {label}, which starts at step {start:,}.")

    if (
        plan.flags.lr_scheduler_type in stock.WITHOUT_WARMUP
        and "warmup_steps" in plan.typed
        and plan.flags.warmup_steps
    ):
        found.append(f"{plan.flags.lr_scheduler_type} makes no warm-up, so warmup_steps has no effect.")

    kind, settings, _ = plan.optimizer
    if kind and kind.own_warmup and (share := kind.own_warmup(settings, steps)) < 0.5:
        found.append(
            f"In {steps:,} steps, {kind.name}'s own warm-up reaches only {share:.0%} of the scheduled rate with "
            f"adam_beta2 {plan.flags.adam_beta2}. Train longer or change adam_beta2."
        )
    return found
