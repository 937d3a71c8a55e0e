"""What the commands share: flags over a config file, plug-ins, and errors without a traceback."""

import argparse
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_lr_extras.settings import InputError, RunError, overridden, present, read_mapping, unknown


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    text = "A Python file that calls register_schedule."
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=text)


def run_plugins(files: list[str]) -> None:
    for file in files:
        if not Path(file).is_file():
            raise InputError(f"plugin: there is no file {file}")
        runpy.run_path(file)


def parse_arguments(kind: Any, argv: list[str], first: tuple[str, ...], **about: str) -> Any:
    """Build the dataclass ``kind`` from an optional config file and the flags that override it.

    ``--help`` lists the flags named in ``first`` ahead of the others.
    """
    from transformers import HfArgumentParser

    names = [field.name for field in fields(kind) if field.init]
    everything = HfArgumentParser(
        kind, add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS, exit_on_error=False
    )
    own = argparse.ArgumentParser(
        add_help=False,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **about,  # type: ignore[arg-type]
    )
    own.add_argument("--config", metavar="FILE", help="A YAML or JSON file of flags; also as the first argument.")
    add_plugin_flag(own)
    if {"-h", "--help"} & set(argv):
        main_flags = own.add_argument_group("main flags")
        for name in first:
            main_flags.add_argument(f"--{name}", metavar="X", help=kind.__dataclass_fields__[name].metadata["help"])
        everything.formatter_class = argparse.HelpFormatter
        print(own.format_help(), "All flags, with those of TrainingArguments", everything.format_help(), sep="\n")
        sys.exit()

    options, argv = own.parse_known_args(["--config", *argv] if argv and not argv[0].startswith("-") else argv)
    run_plugins(options.plugin)
    for number in (int, float):  # The arguments read numbers themselves, so that 1e5 is a whole one.
        everything.register("type", number, str)
    # transformers wants a value after a switch whose default is None; here a bare --bf16 is enough.
    switches = {field.name for field in fields(kind) if field.type == bool | None}
    for index in reversed(range(len(argv))):
        if argv[index][2:].replace("-", "_") in switches and [*argv, "--"][index + 1].startswith("--"):
            argv.insert(index + 1, "true")
    try:
        # A name that is in the namespace already gets no default, so what is not None was typed.
        typed, rest = everything.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(names)))
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    given = read_mapping(options.config) if options.config else {}
    given = overridden(given, present(vars(typed)), getattr(kind, "alternatives", ()))
    for name in [*(word.lstrip("-").partition("=")[0] for word in rest), *(given.keys() - set(names))]:
        raise unknown("flag", name, names)
    try:
        return kind(**given)
    except ValueError as error:  # The checks of transformers.
        raise InputError(str(error)) from None
