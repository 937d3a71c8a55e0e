"""The steps of ``hf-lr-extras pretrain``, from a command to a trained model in the output folder."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from accelerate import PartialState

from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.pretraining import folder, planning, publishing, recipes, report, sizing, starting, timing
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.esm.pretraining.model import ModelSpec
from hf_lr_extras.esm.pretraining.proteins import Data, load_data
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from hf_lr_extras.files import write_json
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.settings import InputError
from hf_lr_extras.spinning import sharing_the_cores
from hf_lr_extras.trainer import launch
from hf_lr_extras.trainer.checkpoints.saving import resuming_processes


def pretrain(command: Command, args: PretrainArguments, started: float) -> None:
    """Train, continue or evaluate. A length in time counts from ``started``, a reading of ``time.monotonic``."""
    launch.check_launch(args.world_size)
    if args.n_gpu > 1:
        raise InputError(
            f"{args.n_gpu} GPUs are visible to one process. Use them all with `accelerate launch --multi_gpu -m "
            "hf_lr_extras.esm`, or choose one with CUDA_VISIBLE_DEVICES"
        )
    if command.only_evaluates:
        return _evaluate(command, args)
    if not command.continues_folder:
        folder.check_free_for_new_run(command.output)
    spec = ModelSpec.of(command.record)
    assay, data = _read_assay(args, spec), load_data(command, args, spec.alphabet)
    with folder.exclusive(command.output) if args.is_main_process else nullcontext():
        _train(command, args, spec, data, assay, started)


def _train(
    command: Command, args: PretrainArguments, spec: ModelSpec, data: Data, assay: Assay | None, started: float
) -> None:
    assert data.training is not None
    output, record = command.output, replace(command.record, splits=data.splits)
    start = starting.starting_point(command, resuming_processes())
    if start is not None and not command.continues_folder:
        record = replace(record, origin=start.as_origin())
    elif start is not None and isinstance(command.resume, Path) and command.resume.resolve().parent == output.resolve():
        record = replace(record, named_start=str(command.resume.resolve()))
    if command.saved_record is None:
        record = recipes.with_step_for_length(record, tokens_per_epoch=data.training.tokens_per_epoch)
    plan_for = partial(planning.plan_run, training=data.training, source=data.source, start=start)
    # A finished run whose checkpoints were deleted has nothing to go on from, but its record still has its length.
    plan = plan_for(record) if start or not folder.finished_at(output) else Plan.of(record)

    if plan.steps is not None and folder.finished_at(output) >= plan.steps:
        return report.say_finished(command)
    starting.check_nothing_is_abandoned(output, start)
    planning.check_worth_running(plan, data.training, start)
    PartialState().wait_for_everyone()

    trainer = EsmTrainer(args, plan, spec, data, assay)
    with sizing.within_memory(args, trainer.packer.tokens_per_batch), sharing_the_cores(args.device):
        if plan.timeline.needs_speed:
            timing.turn_time_into_steps(trainer, plan_for, start.step if start else 0, started)
        if args.is_main_process:
            with publishing.writing(output):
                folder.claim(output, trainer.plan.record)
        report.announce(trainer, command, start)
        results = trainer.train_from(start).metrics
        trainer.check_not_diverged()
        evaluation = report.final_evaluation(trainer) if data.held_out else {}
    publishing.publish(trainer, results, evaluation)


def _evaluate(command: Command, args: PretrainArguments) -> None:
    folder.check_free_for_results(command.output)
    spec = ModelSpec.of(command.record)
    assay, data = _read_assay(args, spec), load_data(command, args, spec.alphabet)
    if not data.held_out:
        raise InputError("--do_eval has nothing to evaluate on; give a --validation_file or a --validation_share")
    trainer = EsmTrainer(args, Plan.of(command.record), spec, data._replace(training=None), assay)
    with sizing.within_memory(args, trainer.packer.tokens_per_batch), sharing_the_cores(args.device):
        metrics = report.final_evaluation(trainer)
    if args.is_main_process:
        with publishing.writing(command.output):
            write_json(command.output / folder.EVAL_RESULTS, metrics)


def _read_assay(args: PretrainArguments, spec: ModelSpec) -> Assay | None:
    if not args.mutations:
        return None
    columns = args.mutation_column, args.score_column
    return Assay.read(args.wild_type, args.mutations, spec.alphabet, spec.config, args.offset, *columns).measured()
