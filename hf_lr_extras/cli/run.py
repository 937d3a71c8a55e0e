"""``hf-lr-extras run``: run a script or a module as Python would, with our Trainer and arguments."""

import argparse
import atexit
import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from hf_lr_extras.cli import patching
from hf_lr_extras.cli.flags import OWN_FLAGS
from hf_lr_extras.settings import InputError, RunError

_USAGE = "hf-lr-extras run [--plugin FILE] (SCRIPT.py | -m MODULE) [ARGS ...]"
_ABOUT = """Run a Trainer script unchanged, with the optimizers, schedules and exact resume of hf-lr-extras.
Everything after the script or the module goes to that program.

examples:
  hf-lr-extras run train.py --optim radam --lr_scheduler_type wsd --output_dir out
  hf-lr-extras run -m trl.scripts.sft --config sft.yaml
  accelerate launch -m hf_lr_extras run train.py --optim muon --output_dir out"""


def main(argv: list[str]) -> None:
    options = _parse(argv)
    program, *arguments = options.command
    try:
        launch = patching.Launch(arguments, options.plugin)
        launch.patch_this_process()
        atexit.register(_warn_if_no_trainer_was_built, program, launch, os.getpid())
        (_run_module if options.is_module else _run_script)(program, arguments)
    except Exception as error:
        atexit.unregister(_warn_if_no_trainer_was_built)  # The error says why.
        if isinstance(error, InputError | RunError):
            sys.exit(f"Error: {error}")
        raise


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "hf-lr-extras run", _USAGE, _ABOUT, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="Run a module, as python -m does.")
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=OWN_FLAGS["plugin"])
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options, misplaced = parser.parse_known_args(argv)
    if misplaced:
        parser.error(f"put {misplaced[0]} after the script or the module")
    if not options.command:
        parser.error("give a script, or -m and a module")
    if not options.is_module and not os.path.isfile(options.command[0]):
        parser.error(f"there is no file {options.command[0]}; to run a module, put -m before its name")
    options.plugin = [os.path.abspath(file) for file in options.plugin]  # The script may change its directory.
    return options


def _run_script(file: str, arguments: list[str]) -> None:
    path = os.path.abspath(file)
    loader = SourceFileLoader("__main__", path)
    namespace = _new_main_module([file, *arguments], import_folder=os.path.dirname(os.path.realpath(file)))
    namespace.update(__file__=path, __loader__=loader, __cached__=None)
    exec(loader.source_to_code(loader.get_data(path), path), namespace)


def _run_module(name: str, arguments: list[str]) -> None:
    _new_main_module(["-m", *arguments], import_folder=os.getcwd())
    # This is the function behind python -m. The public run_module takes __main__ away again before exit handlers run.
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _new_main_module(argv: list[str], import_folder: str) -> dict[str, Any]:
    """Set up ``__main__``, ``sys.argv`` and ``sys.path`` as Python does for a program, and return its globals."""
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = import_folder
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    return vars(module)


def _warn_if_no_trainer_was_built(program: str, launch: patching.Launch, process_id: int) -> None:
    if os.getpid() == process_id and not launch.built_trainer:
        print(  # Not through the logger, which the script may have silenced.
            f"Warning: {program} built no Trainer that hf-lr-extras could reach, so our flags had no effect. If it "
            "starts the training as another command, put hf-lr-extras run in that command.",
            file=sys.stderr,
        )
