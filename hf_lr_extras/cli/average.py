"""``hf-lr-extras average``."""

import argparse
from pathlib import Path

_ABOUT = """Write the mean of several checkpoints' weights as a model that loads like any of them.

example:
  hf-lr-extras average out/checkpoint-1500 out/checkpoint-2000 --output_dir averaged"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "hf-lr-extras average", description=_ABOUT, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoints", nargs="+", type=Path, metavar="CHECKPOINT", help="Or the folder of a model.")
    parser.add_argument("--output_dir", required=True, type=Path, help="A folder that is new or empty.")
    options = parser.parse_args(argv)

    from hf_lr_extras.study.averaging import average

    average([folder.expanduser() for folder in options.checkpoints], options.output_dir.expanduser())
    print(f"Wrote the mean of {len(options.checkpoints)} models to {options.output_dir}")
