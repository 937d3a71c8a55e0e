"""What a run logs at its start and at its end."""

import math

from hf_lr_extras.esm.pretraining import folder
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from hf_lr_extras.log import logger
from hf_lr_extras.plan import inheritance
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint

_FEW_TARGETS = 2500


def say_finished(command: Command) -> None:
    output = command.output
    logger.info(
        "%s is finished, at step %d, and stays as it is. A larger --max_steps continues it.",
        *(output, folder.finished_at(output)),
    )
    if command.saved_record and (changes := inheritance.changes(command.saved_record, command.typed)):
        logger.warning("These flags had no effect: %s.", ", ".join(f"--{name}" for name in changes))


def announce(trainer: EsmTrainer, command: Command, start: Checkpoint | None) -> None:
    args, data, stages = trainer.args, trainer.data, trainer.plan.timeline.stages
    assert data.training is not None
    if command.saved_record and (
        changes := inheritance.describe_changes(command.saved_record, command.typed, command.record)
    ):
        logger.info("Changed from the run so far: %s.", changes)
    if kept := {name: value for name, value in command.record.typed.items() if name not in command.typed}:
        logger.info("Kept from the run so far: %s.", inheritance.listed(kept))
    if start is not None:
        share = trainer.train_dataset.target_share(start.step)
        if not math.isclose(share, saved := start.manifest.get("target_share", share), rel_tol=1e-3):
            logger.warning("Resuming with an mlm_probability of %.3g; it would have been %.3g.", share, saved)
        if stages[-1].first_step == start.step and stages[-1].data_began_at == stages[-1].tokens_before > 0:
            logger.warning("From step %d on, the data is not the checkpoint's: it is now %s.", start.step, data.source)

    orders, tokens = data.training.orders, stages.tokens_at(args.max_steps) - stages[-1].data_began_at
    passes = [
        tokens * share / order.tokens_per_epoch for order, share in zip(orders, data.training.shares, strict=True)
    ]
    logger.info(
        f"Training {trainer.parameter_count:,} parameters on {sum(len(each.proteins.members) for each in orders):,} "
        f"proteins, with {sum(len(each.members) for each in data.held_out.values()):,} held out: {args.max_steps:,} "
        f"steps of {args.tokens_per_step:,} tokens, {' and '.join(f'{float(each):.1f}' for each in passes)} passes."
    )


def final_evaluation(trainer: EsmTrainer) -> dict[str, float]:
    """The final model's metrics, and the starting model's if that was evaluated on the same targets."""
    known = None if trainer.args.load_best_model_at_end else trainer.evaluations.get(trainer.state.global_step)
    metrics = dict(known or trainer.evaluate())
    evaluations = {entry["step"]: entry for entry in trainer.state.log_history if "eval_loss" in entry}
    first = evaluations.get(0, {})
    same_targets = all(first.get(key) == metrics[key] for key in ("eval_targets", "eval_no_context_perplexity"))
    if trainer.state.global_step and same_targets:
        moving = [key for key in metrics if key.endswith(("loss", "accuracy", "spearman", "perplexity"))]
        metrics |= {
            key.replace("eval", "start", 1): first[key] for key in moving if key in first and "context" not in key
        }

    def both(name: str, digits: int) -> str:
        start = f", from {metrics[f'start_{name}']:.{digits}f} at the start" if f"start_{name}" in metrics else ""
        return f"{metrics[f'eval_{name}']:.{digits}f}{start}"

    no_context, targets = metrics["eval_no_context_perplexity"], metrics["eval_targets"]
    logger.info("Validation perplexity %s; the best without context is %.2f.", both("perplexity", 2), no_context)
    if "eval_spearman" in metrics:
        logger.info("Spearman correlation with the assay %s.", both("spearman", 3))
    if trainer.args.model_name_or_path and targets < _FEW_TARGETS:
        uncertainty = max(targets, 1) ** -0.5
        logger.warning(
            f"Only {targets:,} targets are held out, so a perplexity is uncertain by about {uncertainty:.0%}. "
            "Raise --validation_share, or give a --validation_file."
        )
    return metrics
