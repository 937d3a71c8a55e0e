"""From sequence files to a trained model in the output folder."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import transformers
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.model import initial, loading
from hf_lr_extras.esm.model.alphabets import ALPHABETS, Alphabet
from hf_lr_extras.esm.model.encoder import packs_exactly
from hf_lr_extras.esm.pretraining import folder, presets, recipes, report, sizing, timing
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.batches import EvaluationSteps, Packer, TrainingSteps
from hf_lr_extras.esm.pretraining.initialization import initialized
from hf_lr_extras.esm.pretraining.masking import diverged_loss
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM
from hf_lr_extras.esm.pretraining.proteins import Data, load_data
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from hf_lr_extras.files import write_json
from hf_lr_extras.log import logger
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.stages import Stages
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import engines, sharding
from hf_lr_extras.trainer.checkpoints import store


def pretrain(args: PretrainArguments, started: float | None = None) -> None:
    """Train, continue or evaluate, as the flags and the output folder say. Hours count from ``started``."""
    started, output = started or time.monotonic(), Path(args.output_dir)
    engines.check_launch(args.world_size)
    at_start = folder.defaults_at_start(output, args.resume_from_checkpoint, args.cooldown is not None)
    args.show(plan := args.plan(at_start))
    config, alphabet = _describe_model(args, plan)
    assay = args.mutations and Assay.read(args.wild_type, args.mutations, alphabet, config, args.offset).measured()
    data = load_data(args, alphabet, at_start.get("boundaries", {}))
    run = _Run(args, config, alphabet, data, assay or None, started)
    if args.only_evaluates and not run.data.held_out:
        raise InputError("--do_eval has nothing to evaluate on; give a --validation_file or a --validation_share")
    if run.data.training is None or args.only_evaluates:
        run.evaluate(plan)
        return
    with folder.exclusive(output) if args.is_main_process else nullcontext():
        run.train(at_start | {"boundaries": data.boundaries})


def _describe_model(args: PretrainArguments, plan: Plan) -> tuple[Any, Alphabet]:
    if args.model_name_or_path is None:
        alphabet = ALPHABETS[args.alphabet or plan.defaults["alphabet"]]
        config = loading.custom_config(presets.shape_settings(args.typed_flags()), alphabet)
    else:
        config, alphabet = loading.describe(args.model_name_or_path, args.alphabet)
    assert args.max_length
    if config.position_embedding_type == "absolute" and args.max_length > loading.window(config):
        raise InputError(f"max_length is {args.max_length}, but the model has only {loading.window(config)} positions")
    return config, alphabet


@dataclass
class _Run:
    args: PretrainArguments
    config: Any
    alphabet: Alphabet
    data: Data
    assay: Assay | None
    started: float

    @property
    def output(self) -> Path:
        return Path(self.args.output_dir)

    def evaluate(self, plan: Plan) -> None:
        folder.check_free_for_results(self.output)
        trainer = self._build_trainer(plan, trains=False)
        with sizing.within_memory(self.args, trainer.packer.tokens_per_batch):
            metrics = report.final_evaluation(trainer)
        if self.args.is_main_process:
            with folder.writing(self.output):
                write_json(self.output / folder.EVAL_RESULTS, metrics)

    def train(self, at_start: dict[str, Any]) -> None:
        args, training = self.args, self.data.training
        assert training is not None and args.max_length
        model = args.model_name_or_path or presets.model_label(args.typed_flags())
        sizes = recipes.sizes_by_rule(args.typed_flags(), at_start, training.tokens_per_epoch)
        identity = {"model": model, "data": training.digest} | {
            key: getattr(args, key) for key in ("seed", "data_seed", "max_length")
        }
        step_size = {"tokens_per_step": args.plan(sizes | at_start).flags.tokens_per_step}
        folder.check_same_run(self.output, identity | step_size)
        plan = self._plan(sizes | at_start, None)
        finished = folder.finished_at(self.output)
        if args.cooldown is None and plan.steps is not None and finished >= plan.steps:
            return _say_finished(self.output, finished)
        checkpoint, origin = folder.starting_point(self.output, args.resume_from_checkpoint, identity)
        earlier = store.earlier_run(checkpoint, with_rates=args.cooldown is not None) if checkpoint else None
        if checkpoint and "stages" not in at_start:
            at_start = at_start | {"stages": folder.first_stage(checkpoint)}
        plan = self._plan(sizes | at_start, earlier)
        first_step = earlier["step"] if earlier else 0
        if plan.cooldown and finished >= plan.cooldown.first_step + plan.cooldown.steps:
            return _say_finished(self.output, finished)
        if not plan.needs_speed:
            sizing.check_passes(plan, training.tokens_per_epoch, args.max_length)
            if first_step > (plan.steps or 0):
                raise InputError(f"max_steps is {plan.steps}, but {checkpoint} is at step {first_step} already")
        PartialState().wait_for_everyone()

        trainer = self._build_trainer(plan, trains=True)
        with sizing.within_memory(args, trainer.packer.tokens_per_batch):
            estimate = self._time(trainer, at_start, earlier, first_step)
            identity["tokens_per_step"] = args.tokens_per_step
            if args.is_main_process:
                folder.claim(self.output, identity | {folder.ORIGIN: origin, "defaults": trainer.plan.defaults})
            if earlier:
                report.warn_of_changes(trainer, earlier)
            report.announce(trainer, self.data, estimate)
            results = trainer.train(checkpoint or False).metrics
            if not (loss := trainer.current_loss()) <= diverged_loss(self.config):
                raise trainer.divergence(loss)
            evaluation = report.final_evaluation(trainer) if self.data.held_out else {}
        report.publish(trainer, identity | {"train_data": self.data.source}, results, evaluation)

    def _plan(self, defaults: dict[str, Any], earlier: dict[str, Any] | None) -> Plan:
        """The plan for this data. A branch that changes it or the size of a step begins a new stage."""
        training, tokens_per_step = self.data.training, self.args.plan(defaults).flags.tokens_per_step
        assert training is not None and tokens_per_step
        stages = Stages.parse(defaults.get("stages"))
        if earlier or not stages:
            stages = stages.continued(
                earlier["step"] if earlier else 0, tokens_per_step, training.digest, self.data.source
            )
        plan = self.args.plan(defaults | {"stages": stages.plain()})
        plan = plan.sized(Fraction(training.tokens_per_epoch, tokens_per_step), earlier)
        plan.check_length()
        return plan

    def _adopt(self, trainer: EsmTrainer, plan: Plan) -> None:
        assert self.data.training is not None
        self.args.show(plan)
        trainer.plan, shares = plan, recipes.masking_of(self.args.typed_flags(), plan)
        trainer.train_dataset = TrainingSteps(
            self.data.training, trainer.packer, plan.stages, shares, plan.run.steps or 1, plan.schedule_follows_tokens
        )

    def _time(self, trainer: EsmTrainer, at_start: dict[str, Any], earlier: Any, first_step: int) -> float | None:
        """Turn a length in hours into steps, and return the seconds that are left of the run."""
        plan = trainer.plan
        self._adopt(trainer, plan)
        if not timing.can_measure(trainer.accelerator.state):
            if plan.needs_speed:
                raise InputError("max_steps: a length in time cannot be measured under ZeRO-3 or FSDP1; give tokens")
            return None
        if not plan.needs_speed:
            assert plan.steps is not None
            speed = timing.measure(trainer, first_step, None, plan.steps - first_step)
            return (plan.steps - first_step) * speed.per_step(trainer) + speed.once(trainer)

        seconds, defaults = plan.seconds, plan.defaults
        speed = timing.measure(trainer, first_step, seconds, None)
        tokens = timing.steps_in(seconds, speed, trainer) * trainer.args.tokens_per_step
        if sizes := recipes.sizes_by_rule(self.args.typed_flags(), at_start, tokens=tokens):
            defaults = defaults | sizes | {"stages": at_start.get("stages")}
            self._adopt(trainer, self._plan(defaults, earlier))
            speed = timing.measure(trainer, first_step, seconds, None)
        [spent] = broadcast_object_list([time.monotonic() - self.started])
        steps = first_step + timing.steps_in(seconds - spent, speed, trainer)
        self._adopt(trainer, self._plan(defaults | {"timed": {"seconds": seconds, "steps": steps}}, earlier))
        return seconds - spent

    def _build_trainer(self, plan: Plan, trains: bool) -> EsmTrainer:
        args, config = self.args, self.config
        unset_hf_deepspeed_config()  # Or transformers would partition the models below for ZeRO-3 by itself.
        if args.model_name_or_path is None:
            kind = args.initialization or plan.defaults["initialization"]
            weights = initialized(initial.seeded_weights(config, args.seed), config, kind)
        else:
            transformers.set_seed(args.seed)  # For a contact head, if it has none.
            weights = iter(loading.released_model(args.model_name_or_path, config).state_dict().items())
        model = EsmForMaskedLM.adopt(initial.empty_model(config))
        model.compile_layers = args.compile_layers
        if not packs_exactly(config):
            logger.info("This is not a plain ESM-2 model, so it runs on the stock, padded forward pass.")
        try:
            EsmTrainer.get_optimizer_cls_and_kwargs(
                args, model
            )  # Only for its errors, which train() would raise later.
            tokenizer = loading.build_tokenizer(self.alphabet)
            trainer = EsmTrainer(model, args, eval_dataset=self.data.held_out or None, processing_class=tokenizer)
        except (ImportError, RuntimeError, ValueError) as error:  # Flags that clash, or that need another package.
            if isinstance(error, RuntimeError) and "install" not in str(error):
                raise
            raise InputError(str(error).strip()) from error
        if trains:
            engines.check_engine(plan, trainer.accelerator.state)

        assert args.max_length
        tokens = sizing.tokens_per_batch(args, model, trainer.accelerator.state)
        trainer.packer = Packer(args.max_length, tokens, args.process_index, args.world_size, self.alphabet)
        trainer.eval_dataset = {
            name: EvaluationSteps(each, trainer.packer) for name, each in self.data.held_out.items()
        }
        trainer.plan, trainer.assay, trainer.no_context_perplexity = plan, self.assay, self.data.no_context
        sharding.materialize(model, weights, trainer.accelerator, shard=trains)
        return trainer


def _say_finished(output: Path, step: int) -> None:
    logger.info("%s is finished, at step %d, and stays as it is. A larger --max_steps continues it.", output, step)
