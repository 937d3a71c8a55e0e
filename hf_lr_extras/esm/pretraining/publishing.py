"""Putting the final model into the output folder with all that belongs to it, and uploading it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.utils.memory import should_reduce_batch_size
from huggingface_hub import HfApi
from safetensors import SafetensorError

from hf_lr_extras.esm.pretraining import card, recipes
from hf_lr_extras.esm.pretraining.folder import EVAL_RESULTS, TRAIN_RESULTS, WEIGHTS
from hf_lr_extras.files import flush, write_json
from hf_lr_extras.log import logger
from hf_lr_extras.plan import record
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer.checkpoints import store

_STAGING = "_unfinished"
"""The folder where the final files are written before they replace earlier ones."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make a plain error of a failed write. torch and safetensors report a full disk in types of their own."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        by_torch = any(sign in str(error) for sign in ("PytorchStreamWriter", "inline_container", "iostream error"))
        if isinstance(error, RuntimeError) and (should_reduce_batch_size(error) or not by_torch):
            raise
        cause = "is the disk full?" if by_torch else f"{getattr(error, 'strerror', None) or error}."
        raise RunError(
            f"cannot write to {folder}: {cause} What was saved before is as it was, and the same command continues"
        ) from error


def publish(trainer: Any, results: dict[str, Any], evaluation: dict[str, float]) -> None:
    args, state, output = trainer.args, trainer.state, Path(trainer.args.output_dir)
    with _staging(output, args.is_main_process) as staged:
        trainer.save_final_model(staged)
        if not args.is_main_process:
            return
        model_files = [name for name in store.file_names(staged) if not name.endswith((".bin", record.FILE))]
        write_json(staged / store.CHECKSUMS, store.checksums(staged, model_files))
        totals = {"global_step": state.global_step, "num_input_tokens_seen": state.num_input_tokens_seen}
        card.plot_history(
            staged, state.log_history, evaluation.get("eval_no_context_perplexity", trainer.data.no_context)
        )
        card.write_card(staged / card.card_name(output), _settings_for_card(trainer), totals | evaluation)
        trainer.plan.record.save(staged)
        state.save_to_json(str(staged / store.TRAINER_STATE))
        if evaluation:
            write_json(staged / EVAL_RESULTS, evaluation)
        launch = {"world_size": args.world_size, "engine": type(trainer.model_wrapped).__name__}
        write_json(staged / TRAIN_RESULTS, results | totals | launch)
        uploaded = [file.name for file in staged.iterdir() if file.name not in (record.FILE, store.CHECKSUMS)]
        _move_in(staged, output)
    logger.info("Saved the model in %s.", output)
    if args.push_to_hub:
        upload = {"repo_id": trainer.hub_model_id, "revision": args.hub_revision, "commit_message": "End of training"}
        HfApi(token=args.hub_token).upload_folder(folder_path=output, allow_patterns=[*uploaded, "README.md"], **upload)
        shutil.rmtree(output / "_hub", ignore_errors=True)


def _settings_for_card(trainer: Any) -> dict[str, Any]:
    args, plan, stages = trainer.args, trainer.plan, trainer.plan.record.stages
    settings = {"model": plan.record.model, "train_data": trainer.data.source, "data": stages[-1].data}
    names = ("recipe", "seed", "data_seed", "max_length", "tokens_per_step", "max_steps")
    settings |= {name: getattr(args, name) for name in names}
    settings |= {"alphabet": trainer.packer.alphabet.name, "precision": args.mixed_precision}
    settings |= {"schedule": plan.schedule_text(), "mlm_probability": recipes.masking_of(plan.record)}
    optional = {
        "initialization": not args.model_name_or_path and args.initialization,
        "train_weights": args.train_weights,
        "assay": args.mutations,
        "stages": len(stages) > 1 and list(map(asdict, stages)),
        "weights_from": args.load_best_model_at_end and trainer.state.best_model_checkpoint,
    }
    settings |= {"optim": plan.flags.optim, **plan.optimizer.settings}
    return settings | {key: value for key, value in optional.items() if value}


def _move_in(staged: Path, output: Path) -> None:
    """At no moment does the folder hold results beside a model that they do not belong to."""
    last_first = TRAIN_RESULTS, EVAL_RESULTS, store.CHECKSUMS
    files = sorted(staged.iterdir(), key=lambda file: [file.name == name for name in last_first])
    for file in files:
        flush(file)
    for pattern in (TRAIN_RESULTS, EVAL_RESULTS, store.CHECKSUMS, *WEIGHTS):
        for old in output.glob(pattern):
            old.unlink()
    for file in files:  # The last file marks the run as finished.
        file.replace(output / file.name)
    flush(output)


@contextmanager
def _staging(folder: Path, is_main_process: bool) -> Iterator[Path]:
    """An empty folder for the final files, which is gone afterwards."""
    staged = folder / _STAGING
    try:
        with writing(folder):
            if is_main_process:
                shutil.rmtree(staged, ignore_errors=True)
                staged.mkdir()
            yield staged
    finally:
        if is_main_process:
            shutil.rmtree(staged, ignore_errors=True)
