"""More learning-rate schedules, a fast RAdam and ESM-2 pretraining for the Hugging Face Trainer."""

from typing import TYPE_CHECKING

from hf_lr_extras.lazy import exports

if TYPE_CHECKING:
    from hf_lr_extras.radam.optimizer import RAdam as RAdam
    from hf_lr_extras.scheduler import get_scheduler as get_scheduler
    from hf_lr_extras.schedules import Length as Length
    from hf_lr_extras.schedules import Schedule as Schedule
    from hf_lr_extras.schedules import register_schedule as register_schedule
    from hf_lr_extras.trainer.arguments import ArgumentsMixin as ArgumentsMixin
    from hf_lr_extras.trainer.arguments import Seq2SeqTrainingArguments as Seq2SeqTrainingArguments
    from hf_lr_extras.trainer.arguments import TrainingArguments as TrainingArguments
    from hf_lr_extras.trainer.trainer import Seq2SeqTrainer as Seq2SeqTrainer
    from hf_lr_extras.trainer.trainer import Trainer as Trainer
    from hf_lr_extras.trainer.trainer import TrainerMixin as TrainerMixin

_HOMES = {
    "RAdam": "radam.optimizer",
    "get_scheduler": "scheduler",
    **dict.fromkeys(["Length", "Schedule", "register_schedule"], "schedules"),
    **dict.fromkeys(["ArgumentsMixin", "Seq2SeqTrainingArguments", "TrainingArguments"], "trainer.arguments"),
    **dict.fromkeys(["Seq2SeqTrainer", "Trainer", "TrainerMixin"], "trainer.trainer"),
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
