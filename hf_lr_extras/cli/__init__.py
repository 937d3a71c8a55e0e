"""The ``hf-lr-extras`` command."""

import argparse
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import Any

_COMMANDS = {
    "run": "run any Trainer script unchanged, with our optimizers and schedules",
    "preview": "draw a learning-rate schedule from training flags, a config file or a checkpoint",
    "pretrain": "pretrain, continue or evaluate an ESM-2 protein model",
    "compare": "compare the settings, results and curves of runs",
    "forecast": "forecast the loss of any schedule from short runs, and recommend the best",
    "average": "average the weights of checkpoints",
    "score": "score the mutations of a protein",
    "embed": "write a vector for each protein",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        # importlib.metadata is slow to import, so only --version imports it.
        print(parser.prog, import_module("importlib.metadata").version(parser.prog))
        parser.exit()


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="hf-lr-extras", epilog="Each command has its own --help.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in _COMMANDS.items():
        commands.add_parser(name, help=text, add_help=False)
    command = parser.parse_args(argv[:1]).command

    from hf_lr_extras.cli.flags import plain_errors

    with nullcontext() if command == "run" else plain_errors():  # A script keeps its own exit status on Ctrl-C.
        import_module(f"{__name__}.{command}").main(argv[1:])
