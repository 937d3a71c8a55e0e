"""The pretraining command, where a trial step is reported to take 1,000 s on rank 0 and 3,000 s on rank 1."""

import itertools
import os
import sys
from unittest.mock import patch

from hf_lr_extras.cli import main
from hf_lr_extras.esm.pretraining import timing

if __name__ == "__main__":
    trial_step, clock = timing._trial_step, itertools.count(step=100)

    def reported(*args):
        trial_step(*args)
        return [1000.0 + 2000 * int(os.environ["RANK"]), 0.0]

    with patch.multiple(timing, _trial_step=reported, _now=lambda trainer: next(clock)):
        main(["pretrain", *sys.argv[1:]])
