"""What a run says of itself: its first and last lines, and its results, plot and model card."""

import json
import math
import re
import shutil
from itertools import chain, count
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from xxhash import xxh3_64_hexdigest

from hf_lr_extras.esm.pretraining import folder, recipes
from hf_lr_extras.esm.pretraining.folder import PLOT
from hf_lr_extras.esm.pretraining.progress import duration
from hf_lr_extras.esm.pretraining.proteins import Data
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from hf_lr_extras.files import write_json
from hf_lr_extras.log import logger
from hf_lr_extras.schedules.plot import draw
from hf_lr_extras.trainer.checkpoints import store

_SIGNATURE = "<!-- hf-lr-extras rewrites this card only while it is unchanged: {} -->\n"
_FEW_TARGETS = 2500


def announce(trainer: EsmTrainer, data: Data, seconds_left: float | None) -> None:
    assert data.training is not None
    args, orders = trainer.args, data.training.orders
    tokens = trainer.plan.stages.tokens_at(args.max_steps) - trainer.plan.stages[-1].data_began_at
    shares = zip(orders, data.training.shares, strict=True)
    logger.info(
        f"Training {trainer.parameter_count:,} parameters on {sum(len(each.proteins.members) for each in orders):,} "
        f"proteins, with {sum(len(each.members) for each in data.held_out.values()):,} held out: {args.max_steps:,} "
        f"steps of {args.tokens_per_step:,} tokens, "
        f"{' and '.join(f'{float(tokens * share / order.tokens_per_epoch):.1f}' for order, share in shares)} passes."
        + (f" It will take about {duration(seconds_left)}." if seconds_left else "")
    )


def warn_of_changes(trainer: EsmTrainer, earlier: dict[str, Any]) -> None:
    """What a run does otherwise than the checkpoint that it goes on from. The scheduler speaks for the rate."""
    step, stage = earlier["step"], trainer.plan.stages[-1]
    share = trainer.train_dataset.target_share(step)
    if not math.isclose(share, saved := earlier.get("target_share", share), rel_tol=1e-3):
        logger.warning("Resuming with an mlm_probability of %.3g; it would have been %.3g.", share, saved)
    if stage.first_step == step and stage.data_began_at == stage.tokens_before > 0:
        logger.warning("From step %d on, the data is not the checkpoint's: it is now %s.", step, stage.source)


def final_evaluation(trainer: EsmTrainer) -> dict[str, float]:
    """The figures of the weights as they are, with the starting model's if it was evaluated on the same targets."""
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


def publish(trainer: EsmTrainer, about: dict[str, Any], results: dict[str, Any], evaluation: dict[str, float]) -> None:
    """Write the model with all that belongs to it, and upload that if asked to."""
    args, state, plan, output = trainer.args, trainer.state, trainer.plan, Path(trainer.args.output_dir)
    with folder.staging(output, args.is_main_process) as staged:
        trainer.save_final_model(staged)
        if not args.is_main_process:
            return
        totals = {"global_step": state.global_step, "num_input_tokens_seen": state.num_input_tokens_seen}
        settings = about | {"recipe": plan.defaults["recipe"], "alphabet": trainer.packer.alphabet.name}
        settings |= {"max_steps": args.max_steps, "precision": args.mixed_precision, "schedule": plan.schedule_text()}
        settings |= {"mlm_probability": recipes.masking_of(args.typed_flags(), plan), "optim": plan.flags.optim}
        settings |= plan.optimizer.settings
        optional = {
            "initialization": not args.model_name_or_path and (args.initialization or plan.defaults["initialization"]),
            "train_weights": args.train_weights,
            "assay": args.mutations,
            "stages": len(plan.stages) > 1 and plan.stages.plain(),
            "weights_from": args.load_best_model_at_end and state.best_model_checkpoint,
        }
        settings |= {key: value for key, value in optional.items() if value}
        plot_history(
            staged, state.log_history, evaluation.get("eval_no_context_perplexity", trainer.no_context_perplexity)
        )
        write_card(staged / card_name(output), settings, totals | evaluation)
        state.save_to_json(str(staged / store.TRAINER_STATE))
        if evaluation:
            write_json(staged / folder.EVAL_RESULTS, evaluation)
        launch = {"world_size": args.world_size, "engine": type(trainer.model_wrapped).__name__}
        write_json(staged / folder.TRAIN_RESULTS, results | totals | launch)
        written = [file.name for file in staged.iterdir()]
        folder.publish(output)
    logger.info("Saved the model in %s.", output)
    if args.push_to_hub:
        upload = {"repo_id": trainer.hub_model_id, "revision": args.hub_revision, "commit_message": "End of training"}
        HfApi(token=args.hub_token).upload_folder(folder_path=output, allow_patterns=[*written, "README.md"], **upload)
        shutil.rmtree(output / "_hub", ignore_errors=True)


def plot_history(target: Path, history: list[dict[str, Any]], no_context: float) -> None:
    def line(key: str) -> list[tuple[int, float]]:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    steps = [0, *(entry["step"] for entry in history[-1:])]
    losses = {"training": line("loss"), "validation": line("eval_loss")}
    losses["no context"] = [(step, math.log(no_context)) for step in steps]
    files = {key for entry in history for key in entry if re.fullmatch("eval_.+_loss", key)}
    losses |= {key.removeprefix("eval_").removesuffix("_loss"): line(key) for key in sorted(files)}
    panels = {"loss": losses, "learning rate": {"rate": line("learning_rate")}}
    if spearman := line("eval_spearman"):
        panels["Spearman"] = {"assay": spearman}
    draw(panels, target / PLOT, "png")


def _signed(text: bytes) -> bytes:
    return text + _SIGNATURE.format(xxh3_64_hexdigest(text)).encode()


def card_name(output: Path) -> str:
    """The first name that is free, or that a card of ours has with nothing added to it."""
    for name in chain(["README.md", "model_card.md"], (f"model_card_{number}.md" for number in count(2))):
        if not (output / name).exists():
            break
        text = (output / name).read_bytes()
        if text == _signed(text[: -len(_signed(b""))]):
            break
    return name


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4g}"


def write_card(card: Path, recipe: dict[str, Any], results: dict[str, Any]) -> None:
    """The settings go in as JSON in a code block, so that no path or name is read as Markdown."""
    settings = json.dumps(recipe, indent=2, default=str)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", settings))])
    has_start = "start_loss" in results

    def row(name: str) -> str:
        values = [results[name], results.get("start_" + name.removeprefix("eval_"))] if has_start else [results[name]]
        return f"| {name} | {' | '.join(map(_figure, values))} |\n"

    rows = "".join(row(name) for name in results if not name.startswith("start_"))
    header = "| Measure | Value | Starting model |\n|---|---|---|" if has_start else "| Measure | Value |\n|---|---|"
    text = (
        "---\nlibrary_name: transformers\npipeline_tag: fill-mask\ntags: [esm, protein]\n---\n\n"
        "# ESM-2 protein language model\n\n"
        "Trained by masked language modelling with hf-lr-extras. It loads with `AutoModelForMaskedLM` and "
        "`AutoTokenizer` from transformers alone.\n\n"
        f"## Results\n\n{header}\n{rows}\n![Loss and learning rate]({PLOT})\n\n"
        f"## Recipe\n\n{fence}json\n{settings}\n{fence}\n\n"
    )
    card.write_bytes(_signed(text.encode()))
