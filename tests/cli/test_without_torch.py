"""Help and the refusal of a bad flag import neither torch nor transformers, which would take seconds."""

import subprocess
import sys

import pytest

from hf_lr_extras.cli import _COMMANDS

RUN_MODULE = """
import runpy, sys
try:
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
finally:
    print("imported:", sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def without_torch(*words, module="hf_lr_extras"):
    done = subprocess.run([sys.executable, "-c", RUN_MODULE, module, *words], capture_output=True, text=True)
    assert done.stdout.endswith("imported: []\n") and "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("command", _COMMANDS)
def test_help(command):
    done = without_torch(command, "--help")
    assert done.returncode == 0 and done.stdout.startswith(f"usage: hf-lr-extras {command}")


def test_the_full_help_of_the_module_for_launchers_has_the_stock_flags():
    done = without_torch("--help_all", module="hf_lr_extras.esm")
    assert done.returncode == 0 and "--ddp_timeout" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pretrain --max_steps=5", "give --train_file"),
        ("pretrain --train_file", "--train_file needs a value"),
        ("pretrain --train_file=a --ddp_timeot=5", "Did you mean 'ddp_timeout'"),
        ("pretrain --train_file=a --save_steps", "--save_steps needs a value"),
        ("pretrain --train_file=a --ddp_timeout=long", "ddp_timeout: 'long' is not a finite number"),
        ("pretrain --train_file=a --fp16=maybe", "fp16 is 'maybe'"),
        ("pretrain --train_file=a --per_device_train_batch_size=4", "give --tokens_per_step"),
        ("pretrain --train_file=a --save_strategy=step", "Did you mean 'steps'"),
        ("pretrain --train_file=a --ddp_backend=glo", "Did you mean 'gloo'"),
        ("pretrain --train_file=a --metric_for_best_model=eval_los", "Did you mean 'loss'"),
        ("pretrain --train_file=a --optim=adafactr", "Did you mean 'adafactor'"),
        ("preview --optim=adafactr", "Did you mean 'adafactor'"),
        ("preview --max_steps=5 --lr_scheduler_type", "--lr_scheduler_type needs a value"),
        ("preview --max_steps=5 --lr_scheduler_type cosine linaer", "Did you mean 'linear'"),
        ("forecast absent --max_steps=long", "max_steps: 'long'"),
        ("forecast absent --max_steps=5 --lr_scheduler_type=linaer", "Did you mean 'linear'"),
        ("forecast absent --max_steps=5 --learning_rate=high", "learning_rate: 'high'"),
        ("forecast absent --max_steps=5 --warmup_steps=long", "warmup_steps: 'long'"),
        ("forecast absent --max_steps=5 --lr_scheduler_kwargs=1", "lr_scheduler_kwargs must be a mapping"),
        ("run --optim=radam train.py", "put --optim=radam after the script"),
        ("compare a --output", "expected one argument"),
        ("average a --output_dir=b --outptu=c", "unrecognized arguments: --outptu"),
        ("score --alphabet=dna", "invalid choice: 'dna'"),
        ("embed --layer=last", "invalid int value: 'last'"),
    ],
)
def test_refusal(words, message):
    done = without_torch(*words.split())
    assert done.returncode != 0 and message in done.stderr
