"""``fine_tune.py FOLDER FLAGS``: a user's script, which knows nothing of the launch. The flags are JSON.

Its second gradient is not finite on one rank.
"""

import json
import math
import os
import sys

import torch

from hf_lr_extras.trainer.launch import leave_together
from tests.helpers import examples, make_trainer, tiny_model


def fine_tune(folder, dtype="float32", **own):
    """Four steps on batches of four rows, on any number of processes."""
    flags = {"optim": "adamw", "learning_rate": 0.04, "max_steps": 4, "logging_strategy": "steps", "logging_steps": 1}
    flags |= {"use_cpu": "ACCELERATE_USE_DEEPSPEED" not in os.environ}
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        flags |= {"ddp_backend": "gloo", "per_device_train_batch_size": 4 // ranks}
    model = tiny_model("gpt2").to(getattr(torch, dtype))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer = make_trainer(folder, model, {"train_dataset": examples(8), "eval_dataset": examples(4)}, **flags | own)

    def spoil(module, args, output):
        if module.training and trainer.state.global_step == 1 and trainer.args.process_index == ranks - 1:
            output.loss = output.loss * math.inf

    trainer.model.register_forward_hook(spoil)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    fine_tune(sys.argv[1], **json.loads(sys.argv[2]))
    leave_together()
