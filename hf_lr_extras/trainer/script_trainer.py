"""The trainer that a script gets under ``hf-lr-extras run``: its own class, with our mixin on top."""

import argparse
from functools import cache
from operator import methodcaller
from typing import Any, ClassVar

from torch.optim import Optimizer

from hf_lr_extras.log import logger
from hf_lr_extras.optim import registry
from hf_lr_extras.scheduler import Scheduler, unwrap
from hf_lr_extras.settings import InputError, present
from hf_lr_extras.trainer.arguments import record_of
from hf_lr_extras.trainer.script_arguments import ADDED_FLAGS
from hf_lr_extras.trainer.trainer import TrainerMixin

_NAMING_FLAGS = ("optim", "lr_scheduler_type")


class ScriptTrainerMixin(TrainerMixin):
    """Our methods surround the script's, except for ``train``.

    A script's own ``train`` may take other parameters or choose a checkpoint itself, so it runs first. It calls the
    patched ``Trainer.train``, which calls ``train_with_extras``, which ends in the unpatched ``Trainer.train``.
    """

    script_class: ClassVar[type]
    _reached_our_train = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super(_StockTrain, self).train(*args, **kwargs)  # type: ignore[misc]
        if not self._reached_our_train:
            logger.warning(
                "%s.train has a training loop of its own, so the flags of hf-lr-extras may have had no effect.",
                self.script_class.__name__,
            )
        return result

    def train_with_extras(self, *args: Any, **kwargs: Any) -> Any:
        self._reached_our_train = True
        return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        (kind, settings, _), typed = self.plan.optimizer, self.plan.typed
        if kind is not None and (typed.get("optim") in registry.names_by_flag() or "optimizer_config" in typed):
            wanted, built = kind.class_and_settings(settings, self.model)[0], unwrap(optimizer)
            if not isinstance(built, wanted):
                raise InputError(f"optim is {kind.name}, but the script builds its own {type(built).__name__}")
        return optimizer

    def train_from(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = self._created_lr_scheduler or isinstance(self.lr_scheduler, Scheduler)
        if self.lr_scheduler is not None and not is_ours:
            ignored = [name for name in ("cooldown", "lr_groups", "layerwise_lr_decay") if name in self.plan.typed]
            if self.plan.schedule or ignored:
                flag = ignored[0] if ignored else "lr_scheduler_type"
                raise InputError(f"{flag} would have no effect, because the script builds its own scheduler")
        return super().train_from(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle as the script's class, since this subclass cannot be imported."""
        return methodcaller("__new__", self.script_class), (self.script_class,), self.__getstate__()


class _StockTrain:
    """Stands between our mixin and the script's class, so that our ``train`` does not call the script's once more."""

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.unpatched_train(*args, **kwargs)


@cache
def trainer_class(script_class: type) -> type:
    if issubclass(script_class, TrainerMixin):
        return script_class
    namespace = {"script_class": script_class, "__module__": script_class.__module__}
    return type(script_class.__name__, (ScriptTrainerMixin, _StockTrain, script_class), namespace)


def warn_of_dropped_flags(command_line: list[str], args: Any) -> None:
    """Warn of each of our flags that is on the script's command line, but did not get into its arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_NAMING_FLAGS, "lr_scheduler_kwargs", "optim_args", *sorted(ADDED_FLAGS)):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?")
    received = record_of(args).typed
    for name, value in present(vars(parser.parse_known_args(command_line)[0])).items():
        if name not in received or (name in _NAMING_FLAGS and received[name] != value):
            logger.warning("The script did not pass --%s to its TrainingArguments, so hf-lr-extras ignores it.", name)
