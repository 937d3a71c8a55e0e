"""A user's script, which knows nothing of the launch. Its second gradient is not finite on one rank."""

import math
import os
import sys

from hf_lr_extras.trainer.launch import leave_together
from tests.helpers import examples, make_trainer, tiny_model

if __name__ == "__main__":
    flags = {"optim": "adamw", "learning_rate": 0.04, "max_steps": 4, "logging_strategy": "steps", "logging_steps": 1}
    flags |= {"ddp_backend": "gloo", "use_cpu": "ACCELERATE_USE_DEEPSPEED" not in os.environ}
    trainer = make_trainer(sys.argv[1], tiny_model("gpt2"), {"train_dataset": examples(8)}, **flags)

    def spoil(module, args, output):
        if trainer.state.global_step == 1 and trainer.args.process_index == 1:
            output.loss = output.loss * math.inf

    trainer.model.register_forward_hook(spoil)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    leave_together()
