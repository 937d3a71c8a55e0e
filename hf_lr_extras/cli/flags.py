"""Training flags over a config file, as ``pretrain`` and ``preview`` take them. Reading them imports no torch."""

import argparse
import dataclasses
import runpy
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hf_lr_extras.settings import InputError, RunError, overridden, read_mapping, unknown
from hf_lr_extras.trainer.fields import field_types

OWN_FLAGS = {"plugin": "A Python file that calls register_schedule or register_optimizer."}


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


class CommandLine(NamedTuple):
    sources: list[str]
    """The first arguments, and those of ``--config``."""
    flags: dict[str, Any]


def read_command_line(argv: list[str], lists: Collection[str] = ()) -> CommandLine:
    """Every flag as text, whatever its name, and run the plug-ins. A flag without a value is ``True``.

    A flag in ``lists`` gathers all its values, also when it is repeated. For any other flag, the last value counts.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("sources", nargs="*")
    for option in {word.partition("=")[0] for word in argv if word.startswith("--") or word in ("-h", "-o")} - {"--"}:
        name = {"-h": "help", "-o": "output"}.get(option) or option.removeprefix("--").replace("-", "_")
        parser.add_argument(option, dest=f"flag {name}", nargs="*", action="append")
    typed, rest = parser.parse_known_args(argv)
    if rest:
        raise InputError(f"{rest[0]} follows no flag; write a value that begins with - as --flag=value")

    flags: dict[str, Any] = {}
    for key, occurrences in vars(typed).items():
        if (name := key.removeprefix("flag ")) == key:
            continue
        if name in (*lists, "config", "plugin", "output"):
            if not all(occurrences):
                raise InputError(f"--{name} needs a value")
            flags[name] = [value for values in occurrences for value in values]
        elif strays := [value for values in occurrences for value in values[1:]]:
            raise InputError(f"{strays[0]} follows no flag; files and checkpoints come before the flags")
        else:
            flags[name] = next(iter(occurrences[-1]), True)
    for file in flags.pop("plugin", ()):
        if not Path(file).is_file():
            raise InputError(f"plugin: there is no file {file}")
        runpy.run_path(file)
    return CommandLine([*typed.sources, *flags.pop("config", ())], flags)


def training_flags(argv: list[str], alternatives: Any = ()) -> dict[str, Any]:
    """The config file's flags, overridden by the command line."""
    lists = (
        "train_file",
        "train_weights",
        "validation_file",
        "report_to",
        "label_names",
        "include_for_metrics",
        "optim_target_modules",
    )
    sources, typed = read_command_line(argv, lists)
    if len(sources) > 1:
        raise InputError(f"give one config file, not {' and '.join(sources)}")
    flags = overridden(read_mapping(sources[0]) if sources else {}, typed, alternatives)
    if str(flags.get("max_steps")) == "-1":  # That is how transformers says "none".
        del flags["max_steps"]
    return {name.removeprefix("no_"): False if name.startswith("no_") else value for name, value in flags.items()}


def declared_flags(kind: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, once each is known to be a field of the dataclass ``kind`` and to have a value if it needs one."""
    types, given = field_types(kind), {}
    for name, value in flags.items():
        if name not in types:
            raise unknown("flag", name, types)
        elif value is True and bool not in types[name] and name != "resume_from_checkpoint" and name != "fsdp":
            raise InputError(f"--{name} needs a value")
        elif isinstance(value, list) and len(value) == 1 and not any("list" in str(each) for each in types[name]):
            [value] = value
        given[name] = value
    return given


def build_arguments(kind: Any, flags: dict[str, Any]) -> Any:
    """An instance of the arguments class ``kind``, which converts the values itself."""
    try:
        return kind(**declared_flags(kind, flags))
    except ValueError as error:  # The checks of transformers.
        raise InputError(str(error)) from None


def help_texts(kind: Any) -> dict[str, str]:
    texts = {item.name: item.metadata.get("help", "") for item in dataclasses.fields(kind) if item.init}
    return {name: text for name, text in texts.items() if text != argparse.SUPPRESS}


def print_help(command: str, about: str, sections: dict[str, dict[str, str]]) -> None:
    parser = argparse.ArgumentParser(
        usage=command, description=about, add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for title, texts in sections.items():
        group = parser.add_argument_group(title)
        for name, text in texts.items():
            group.add_argument(f"--{name}", action="store_true", help=text)
    parser.print_help()
