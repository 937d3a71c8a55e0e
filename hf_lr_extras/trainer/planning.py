"""The plan of a Trainer's run, from its arguments and from the checkpoint that it goes on from."""

from dataclasses import replace
from typing import Any

from hf_lr_extras.log import logger
from hf_lr_extras.optim import registry
from hf_lr_extras.plan import inheritance
from hf_lr_extras.plan.flags import EVALUATION_FLAGS, LOOP_FLAGS, Flags
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import present
from hf_lr_extras.trainer import precision
from hf_lr_extras.trainer.arguments import ArgumentsMixin, TrainingArguments, record_of
from hf_lr_extras.trainer.fields import with_annotated_types

_IN_DEEPSPEEDS_CONFIG = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm")


def plan_of_trainer(trainer: Any, run: Record | None = None) -> Plan:
    """The plan of a new run, or of one that goes on from the record ``run``."""
    given = record_of(trainer.args, resumes=run is not None)
    if run is None:
        optim, optim_args = given.defaults.get("optim", ""), given.typed.get("optim_args")
        optim = registry.default_for(optim, optim_args, precision.lacks_fp32_copy(trainer))
        return Plan.of(replace(given, defaults=given.defaults | {"optim": optim}))
    inheritable = _inheritable(trainer)
    record = _inherit(run, given, inheritable)
    if not _can_find_best_model(record.values):
        record = _inherit(run, given, inheritable - _flags_that_need_best_model(record))
    return Plan.of(record)


def _inherit(run: Record, given: Record, names: set[str]) -> Record:
    # Earlier releases of pretrain saved flags as text, and the text "False" would count as true.
    typed = with_annotated_types(TrainingArguments, {name: value for name, value in run.typed.items() if name in names})
    defaults = given.defaults | {name: value for name, value in present(run.defaults).items() if name in names}
    if "num_train_epochs" in given.typed:  # A length that is typed now beats one that the run had as a default.
        defaults["max_steps"] = given.defaults.get("max_steps")
    return inheritance.inherit(Record(typed, defaults, origin=run.origin), given.typed)


def _can_find_best_model(flags: dict[str, Any]) -> bool:
    """Whether the run evaluates when it saves. If not, its "best" model would stay one from before the resume."""
    evaluates, saves = flags.get("eval_strategy") or "no", flags.get("save_strategy")
    if evaluates == "no" or saves not in (evaluates, "best"):
        return False
    intervals = flags["save_steps"], flags.get("eval_steps") or flags["logging_steps"]
    return saves != "steps" or min(intervals) < 1 or intervals[0] % intervals[1] == 0


def _flags_that_need_best_model(record: Record) -> set[str]:
    saves_best = record.values.get("save_strategy") == "best"
    return {"load_best_model_at_end", *(["save_strategy"] if saves_best else [])}


def _inheritable(trainer: Any) -> set[str]:
    """The flags that can still take effect once the trainer has been built."""
    if not isinstance(trainer.args, ArgumentsMixin):  # Stock arguments cannot tell what was left out.
        return Flags.model_fields.keys() - trainer.args.__dataclass_fields__.keys()
    names = {*Flags.model_fields, *LOOP_FLAGS}
    names -= set(_IN_DEEPSPEEDS_CONFIG if trainer.is_deepspeed_enabled else ())
    return names - set(EVALUATION_FLAGS if trainer.eval_dataset is None else ())


def log_inheritance(trainer: Any, run: Record, plan: Plan) -> None:
    """Say which flags were changed, which were left out and kept, and which could not be kept."""
    given, now = record_of(trainer.args, resumes=True), plan.record.values
    comparable = Record({name: value for name, value in run.typed.items() if name in Flags.model_fields}, run.values)
    typed = {name: value for name, value in given.typed.items() if name in run.values}
    if changes := inheritance.describe_changes(comparable, typed, plan.record):
        logger.info("Changed since the checkpoint: %s.", changes)
    left_out = {
        name: value
        for name, value in present(run.values).items()
        if name not in given.typed and not inheritance.same_value(value, given.defaults.get(name))
    }
    kept = {name: value for name, value in left_out.items() if inheritance.same_value(value, now.get(name))}
    if kept:
        logger.info("Kept from the checkpoint: %s.", inheritance.listed(kept))
    too_late = left_out.keys() - Flags.model_fields.keys() - kept.keys()
    lost = {name: left_out[name] for name in sorted(too_late) if getattr(trainer.args, name, None) != left_out[name]}
    if lost and isinstance(trainer.args, ArgumentsMixin):
        logger.warning(
            "The run had %s, which this trainer cannot apply. Give it in the arguments if you want it.",
            inheritance.listed(lost),
        )
