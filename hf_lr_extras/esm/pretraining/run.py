"""From sequence files to a trained model in the output folder."""

import shutil
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from accelerate import PartialState
from huggingface_hub import HfApi
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Order
from hf_lr_extras.esm.data.split import Proteins, evaluation_sample, split
from hf_lr_extras.esm.model import initial, loading
from hf_lr_extras.esm.model.alphabets import ESM2
from hf_lr_extras.esm.model.encoder import packs_exactly
from hf_lr_extras.esm.pretraining import folder, presets, report, sizing
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.batches import EvaluationSteps, Packer, TrainingSteps
from hf_lr_extras.esm.pretraining.masking import diverged_loss, no_context_perplexity
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from hf_lr_extras.files import read_json, write_json
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import engines, sharding
from hf_lr_extras.trainer.checkpoints import store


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
    return Data(order, held_out, no_context_perplexity(ESM2, measured))


def build_trainer(args: PretrainArguments, config: Any, data: Data) -> EsmTrainer:
    unset_hf_deepspeed_config()  # Or transformers would partition the models below for ZeRO-3 by itself.
    if args.model_name_or_path is None:
        weights = initial.seeded_weights(config, args.seed)
    else:
        transformers.set_seed(args.seed)  # For a contact head, if it has none.
        weights = iter(loading.released_model(args.model_name_or_path, config).state_dict().items())
    model = EsmForMaskedLM.adopt(initial.empty_model(config))
    model.compile_layers = args.compile_layers
    if not packs_exactly(config):
        logger.info("This is not a plain ESM-2 model, so it runs on the stock, padded forward pass.")
    trainer = _new_trainer(model, args, data)

    assert args.max_length
    tokens = sizing.tokens_per_batch(args, model, trainer.accelerator.state)
    trainer.packer = Packer(args.max_length, tokens, args.process_index, args.world_size)
    trainer.train_dataset = data.order and TrainingSteps(data.order, trainer.packer)
    trainer.eval_dataset = data.held_out and EvaluationSteps(data.held_out, trainer.packer)
    sharding.materialize(model, weights, trainer.accelerator, shard=data.order is not None)
    return trainer


def _new_trainer(model: EsmForMaskedLM, args: PretrainArguments, data: Data) -> EsmTrainer:
    parts = {"eval_dataset": data.held_out, "processing_class": loading.build_tokenizer()}
    try:
        EsmTrainer.get_optimizer_cls_and_kwargs(args, model)  # Only for its errors, which train() would raise later.
        return EsmTrainer(model, args, **parts, no_context_perplexity=data.no_context)
    except (ImportError, RuntimeError, ValueError) as error:  # Flags that clash, or that need another package.
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise InputError(str(error).strip()) from error


def pretrain(args: PretrainArguments) -> None:
    """Train, continue or evaluate, as the flags and the output folder say."""
    engines.check_launch(args.world_size)
    assert args.max_length
    shape = presets.preset_of(args.typed_flags()).shape
    config = loading.new_config(*shape) if shape else loading.released_config(args.model_name, args.max_length)
    data, output = load_data(args), Path(args.output_dir)
    if data.order is None or (args.only_evaluates and data.held_out):
        folder.check_free_for_results(output)
        trainer = build_trainer(args, config, data._replace(order=None))
        with sizing.within_memory(args, trainer.packer.tokens_per_batch):
            metrics = _evaluate(trainer)
        if args.is_main_process:
            with folder.writing(output):
                write_json(output / folder.EVAL_RESULTS, metrics)
        return

    plan = args.plan().sized(Fraction(data.order.tokens_per_epoch, data.order.tokens_per_step))
    sizing.check_passes(plan, data.order.tokens_per_epoch, args.max_length)
    plan.check_length()
    args.show(plan)
    with folder.exclusive(output) if args.is_main_process else nullcontext():
        _train(args, config, data, data.order, output)


def _train(args: PretrainArguments, config: Any, data: Data, order: Order, output: Path) -> None:
    identity = {
        "model": args.model_name,
        "data": order.proteins.digest(),
        **{name: getattr(args, name) for name in ("seed", "data_seed", "tokens_per_step", "max_length")},
    }
    folder.check_same_run(output, identity)
    finished = folder.finished_at(output)
    if finished >= args.max_steps:
        logger.info(
            "%s is finished, at step %d, and stays as it is. A larger --max_steps continues it.", output, finished
        )
        return
    checkpoint, origin = folder.starting_point(output, args.resume_from_checkpoint, identity)
    if checkpoint and (step := read_json(checkpoint / store.TRAINER_STATE)["global_step"]) > args.max_steps:
        raise InputError(f"max_steps is {args.max_steps}, but {checkpoint} is at step {step} already")
    PartialState().wait_for_everyone()
    if args.is_main_process:
        folder.claim(output, identity | {folder.ORIGIN: origin})

    trainer = build_trainer(args, config, data)
    logger.info(
        "Training %s parameters on %s proteins, with %s held out: %s steps of %s tokens, %.1f passes.",
        *(f"{count:,}" for count in (trainer.parameter_count, len(order.proteins.members))),
        *(f"{count:,}" for count in (len(data.held_out.members) if data.held_out else 0, args.max_steps)),
        f"{order.tokens_per_step:,}",
        args.max_steps * order.tokens_per_step / order.tokens_per_epoch,
    )
    with sizing.within_memory(args, trainer.packer.tokens_per_batch):
        results = trainer.train(checkpoint or False).metrics
        if not (loss := trainer.current_loss()) <= diverged_loss(config):
            raise trainer.divergence(loss)
        evaluation = _evaluate(trainer) if data.held_out else {}
    with folder.staging(output, args.is_main_process) as staged:
        trainer.save_final_model(staged)
        if not args.is_main_process:
            return
        state, card = trainer.state, report.card_name(output)
        totals = {"global_step": state.global_step, "num_input_tokens_seen": state.num_input_tokens_seen}
        plan = trainer.plan
        settings = identity | {"train_data": str(args.source(args.train_file, args.dataset_name))}
        settings |= {"max_steps": args.max_steps, "precision": args.mixed_precision, "schedule": plan.schedule_text()}
        settings |= {"optim": plan.flags.optim, **plan.optimizer.settings}
        if args.load_best_model_at_end and state.best_model_checkpoint:
            settings["weights_from"] = state.best_model_checkpoint
        no_context = evaluation.get("eval_no_context_perplexity", data.no_context)
        report.plot_history(staged, state.log_history, no_context)
        report.write_card(staged / card, settings, totals | evaluation)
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


def _evaluate(trainer: EsmTrainer) -> dict[str, float]:
    current = None if trainer.args.load_best_model_at_end else trainer.evaluations.get(trainer.state.global_step)
    metrics = current or trainer.evaluate()
    logger.info(
        "Validation perplexity %.2f; the best without context is %.2f.",
        metrics["eval_perplexity"],
        metrics["eval_no_context_perplexity"],
    )
    return metrics
