"""Runs ``hf-lr-extras pretrain``, for launchers that want a file."""

import runpy

if __name__ == "__main__":
    runpy.run_module("hf_lr_extras.esm", run_name="__main__")
