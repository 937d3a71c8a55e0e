"""The changes that ``hf-lr-extras run`` makes to transformers, in the script's process and its workers.

The classes of transformers keep their names and bases. Calling one, or any class derived from one, gives an instance of
a subclass that has our mixin first. So it does not matter how a script imports a class or what it derives from it.

Each module is patched when the script imports it. Importing torch or transformers any earlier would ignore the
environment variables that a script sets in its first lines.
"""

import dataclasses
import inspect
import multiprocessing.spawn
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hf_lr_extras.cli.flags import read_command_line

_Patches = dict[str, Callable[[ModuleType], None]]


@dataclasses.dataclass
class Launch:
    """One ``hf-lr-extras run``. A spawned worker gets a copy, and is patched as it unpickles the copy."""

    script_arguments: list[str]
    plugins: list[str]
    trainer_pipe: tuple[Any, Any] = dataclasses.field(default_factory=lambda: multiprocessing.Pipe(duplex=False))
    """Holds a message once the script's process or a worker has built a Trainer. Shared memory would not do: Python
    cannot pass one block of it to a spawned worker twice, and the script may have values in the same block."""

    @property
    def built_trainer(self) -> bool:
        return self.trainer_pipe[0].poll()

    def patch_this_process(self) -> None:
        patches: _Patches = {
            "transformers.training_args": _patch_arguments,
            "transformers.trainer": self._patch_trainer,
        }
        for name in patches.keys() & sys.modules.keys():
            patches.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, _PatchAfterImport(patches))
        _patch_existing_parsers(ArgumentParser)
        ArgumentParser.__init_subclass__ = classmethod(_patch_new_parser)  # type: ignore[assignment, method-assign]
        self._pass_to_spawned_workers()
        read_command_line([f"--plugin={file}" for file in self.plugins])

    def _pass_to_spawned_workers(self) -> None:
        """A spawned worker imports the script anew. It unpickles the preparation data before that."""
        stock = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: stock(name) | {"hf_lr_extras": self}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.patch_this_process()

    def _patch_trainer(self, module: ModuleType) -> None:
        @wraps(module.Trainer.__init__)  # For inspect.signature.
        def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            from hf_lr_extras.trainer.script_trainer import trainer_class

            if not self.built_trainer:
                self.trainer_pipe[1].send("built")
            return object.__new__(trainer_class(cls))

        @wraps(module.Trainer.train)
        def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from hf_lr_extras.trainer.script_trainer import ScriptTrainerMixin, warn_of_dropped_flags

            warn_of_dropped_flags(self.script_arguments, trainer.args)
            method = trainer.train_with_extras if isinstance(trainer, ScriptTrainerMixin) else trainer.unpatched_train
            return method(*args, **kwargs)

        module.Trainer.__new__ = staticmethod(new)
        module.Trainer.unpatched_train, module.Trainer.train = module.Trainer.train, train


def _patch_arguments(module: ModuleType) -> None:
    @wraps(module.TrainingArguments.__init__)  # For inspect.signature.
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        from hf_lr_extras.trainer.script_arguments import arguments_class

        return object.__new__(arguments_class(cls))

    module.TrainingArguments.__new__ = staticmethod(new)


def _patch_existing_parsers(base: type[ArgumentParser]) -> None:
    for parser_class in base.__subclasses__():
        _patch_parser(parser_class)
        _patch_existing_parsers(parser_class)


def _patch_new_parser(parser_class: Any, **kwargs: Any) -> None:
    super(ArgumentParser, parser_class).__init_subclass__(**kwargs)
    _patch_parser(parser_class)


def _patch_parser(parser_class: Any) -> None:
    """Give our flags to a parser that takes ``dataclass_types``, as ``HfArgumentParser`` and TRL's copy of it do."""
    stock_init = vars(parser_class).get("__init__")
    if stock_init is None or "dataclass_types" not in inspect.signature(stock_init).parameters:
        return

    @wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock_init).bind(*args, **kwargs)
        given = call.arguments.get("dataclass_types")
        if given is not None and "transformers.training_args" in sys.modules:
            from hf_lr_extras.trainer.script_arguments import classes_for_parser

            call.arguments["dataclass_types"] = classes_for_parser(given)
        stock_init(*call.args, **call.kwargs)

    parser_class.__init__ = init


class _PatchAfterImport:
    """An import hook that calls ``patches[name]`` with a module as soon as the module's code has run."""

    def __init__(self, patches: _Patches) -> None:
        self.patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec
