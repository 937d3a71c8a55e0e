"""From sequence files to a trained model in the output folder."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accelerate import PartialState

from hf_lr_extras.esm import folder, loading, report, sizing
from hf_lr_extras.esm.arguments import PretrainArguments
from hf_lr_extras.esm.batches import EvaluationSteps, Packer, TrainingSteps
from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Order
from hf_lr_extras.esm.data.split import Proteins, evaluation_sample, split
from hf_lr_extras.esm.metrics import no_context_perplexity
from hf_lr_extras.esm.model import EsmForMaskedLM, packs_exactly
from hf_lr_extras.esm.trainer import EsmTrainer
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import engines, resuming


class Data(NamedTuple):
    order: Order | None
    """``None`` when only evaluating."""
    held_out: Proteins | None
    no_context: float


def load_data(args: PretrainArguments) -> Data:
    sources = args.source(args.train_file, args.dataset_name), args.source(args.validation_file)
    for source in filter(None, sources):  # A missing second file should not wait for the first to be prepared.
        source.version()
    corpus, validation = (prepare(source, args.corpus_cache) if source else None for source in sources)
    order = None
    held_out = evaluation_sample(validation, np.arange(len(validation)), args.max_eval_samples) if validation else None
    if corpus:
        clusters = (
            cluster_keys(corpus, Path(args.cluster_file).expanduser(), args.corpus_cache) if args.cluster_file else None
        )
        proteins, members = split(corpus, clusters, validation, args.validation_share)
        held_out = evaluation_sample(corpus, members, args.max_eval_samples) if len(members) else held_out
        assert args.max_length and args.tokens_per_step
        seed = args.seed if args.data_seed is None else args.data_seed
        order = Order(proteins, args.max_length, args.tokens_per_step, seed)
    measured = validation or corpus
    assert measured
    return Data(order, held_out, no_context_perplexity(measured))


def build_trainer(args: PretrainArguments, config: Any, data: Data) -> EsmTrainer:
    model = EsmForMaskedLM.adopt(loading.build_model(config, args.model_name_or_path, args.seed))
    model.compile_layers = args.compile_layers
    if not packs_exactly(config):
        logger.info("This is not a plain ESM-2 model, so it runs on the stock, padded forward pass.")
    assert args.max_length
    packer = Packer(args.max_length, sizing.tokens_per_batch(args, model), args.process_index, args.world_size)
    args.tokens_per_batch = packer.tokens_per_batch
    steps = {
        "train_dataset": data.order and TrainingSteps(data.order, packer, args.max_steps),
        "eval_dataset": data.held_out and EvaluationSteps(data.held_out, packer),
    }
    tokenizer = loading.build_tokenizer()
    try:
        EsmTrainer.get_optimizer_cls_and_kwargs(args, model)  # Only for its errors, which train() would raise later.
        return EsmTrainer(model, args, **steps, processing_class=tokenizer, no_context_perplexity=data.no_context)
    except (ImportError, RuntimeError, ValueError) as error:  # Flags that clash, or that need another package.
        raise InputError(str(error).strip()) from error


def pretrain(args: PretrainArguments) -> None:
    """Train, continue or evaluate, as the flags and the output folder say."""
    engines.check_launch(args.world_size)
    assert args.max_length
    name = args.model_name_or_path
    config = loading.preset_config(args.preset) if name is None else loading.released_config(name, args.max_length)
    data, output = load_data(args), Path(args.output_dir)
    if data.order is None or (args.evaluate_only and data.held_out):
        if folder.holds_a_model(output):
            raise InputError(f"{output} holds a model, whose results this would overwrite; choose another --output_dir")
        trainer = build_trainer(args, config, data._replace(order=None))
        trainer.model.to(args.device)  # A sharding engine would place it only for training.
        _evaluate(trainer, output)
        return

    args.max_steps = sizing.run_length(args, data.order.tokens_per_epoch)
    for event in ("logging", "eval", "save"):  # To the stock loop the whole run is one epoch.
        if getattr(args, f"{event}_strategy") == "epoch":
            steps = math.ceil(data.order.tokens_per_epoch / data.order.tokens_per_step)
            args.fill(**{f"{event}_strategy": type(args.save_strategy)("steps"), f"{event}_steps": steps})
    with folder.exclusive(output) if args.is_main_process else nullcontext():
        _train(args, config, data, data.order, output)


def _train(args: PretrainArguments, config: Any, data: Data, order: Order, output: Path) -> None:
    identity = {
        "model": args.model_name_or_path or args.model_size,
        "data": order.proteins.digest(),
        **{name: getattr(args, name) for name in ("seed", "data_seed", "tokens_per_step", "max_length")},
    }
    folder.check_same_run(output, identity)
    finished = folder.read_json(output / folder.TRAIN_RESULTS).get("global_step", 0)
    if finished >= args.max_steps:
        logger.info(
            "%s is finished, at step %d, and stays as it is. A larger --max_steps continues it.", output, finished
        )
        return
    checkpoint, origin = _checkpoint(args, identity, output, finished)
    PartialState().wait_for_everyone()
    if args.is_main_process:
        folder.claim(output, identity | {folder.ORIGIN: origin})

    trainer = build_trainer(args, config, data)
    logger.info(
        "Training %s parameters on %s proteins, with %s held out: %s steps of %s tokens, %.1f passes.",
        *(f"{count:,}" for count in (trainer.model.num_parameters(), len(order.proteins.members))),
        *(f"{count:,}" for count in (len(data.held_out.members) if data.held_out else 0, args.max_steps)),
        f"{order.tokens_per_step:,}",
        args.max_steps * order.tokens_per_step / order.tokens_per_epoch,
    )
    results = trainer.train(checkpoint or False).metrics
    evaluation = _evaluate(trainer, output) if data.held_out else {}
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()
    if args.is_main_process:
        state = trainer.state
        totals = {"global_step": state.global_step, "num_input_tokens_seen": state.num_input_tokens_seen}
        recipe = args.recipe()
        settings = identity | {"train_data": str(args.source(args.train_file, args.dataset_name))}
        settings |= {"max_steps": args.max_steps, "precision": args.mixed_precision, "schedule": trainer.schedule_text}
        settings |= {"optim": recipe.flags.optim, **(recipe.optimizer_settings or {})}
        report.plot_history(output, state.log_history, data.no_context)
        report.write_card(output, settings, totals | evaluation)
        trainer.save_state()
        launch = {"world_size": args.world_size, "engine": type(trainer.model_wrapped).__name__}
        # Last of all, because this file marks the run as finished.
        folder.write_json(output / folder.TRAIN_RESULTS, results | totals | launch)
        logger.info("Saved the model in %s.", output)


def _checkpoint(
    args: PretrainArguments, identity: dict[str, Any], output: Path, finished: int
) -> tuple[str | None, str | None]:
    """Where to continue from, and the named checkpoint that the run went on from.

    A named checkpoint counts only until the run has one of its own, so that the same command continues it.
    """
    request = resuming.read_request(args.resume_from_checkpoint)
    origin = folder.read_json(output / folder.RUN).get(folder.ORIGIN)
    checkpoint = resuming.choose_checkpoint(True, output) if request is True else resuming.newest_whole(output)
    if isinstance(request, Path):
        named = request.resolve()
        if checkpoint is None or Path(checkpoint).resolve() == named:
            checkpoint = resuming.choose_checkpoint(request, output)
            if (named.parent / folder.RUN).exists():
                folder.check_same_run(named.parent, identity)
        elif origin != str(named):
            raise InputError(
                f"going on from {request} would abandon {checkpoint}. To branch, choose another --output_dir; "
                "to continue, leave out --resume_from_checkpoint"
            )
        origin = str(named)
    if checkpoint is None:
        if finished:
            raise InputError(
                f"{output} is finished and has no checkpoint to continue from; choose another --output_dir"
            )
        return None, None
    if (step := folder.read_json(Path(checkpoint, "trainer_state.json"))["global_step"]) > args.max_steps:
        raise InputError(f"max_steps is {args.max_steps}, but {checkpoint} is at step {step} already")
    return str(checkpoint), origin


def _evaluate(trainer: EsmTrainer, output: Path) -> dict[str, float]:
    current = trainer.evaluated and trainer.evaluated[0] == trainer.state.global_step
    metrics = (
        trainer.evaluated[1]
        if trainer.evaluated and current and not trainer.args.load_best_model_at_end
        else trainer.evaluate()
    )
    if trainer.args.is_main_process:
        folder.write_json(output / folder.EVAL_RESULTS, metrics)
    logger.info(
        "Validation perplexity %.2f; the best without context is %.2f.",
        metrics["eval_perplexity"],
        trainer.no_context_perplexity,
    )
    return metrics
