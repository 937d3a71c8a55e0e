"""A script as people write them. It knows nothing of hf-lr-extras."""

import os
import signal
import sys
from dataclasses import dataclass

import torch
import transformers
from transformers import HfArgumentParser, Trainer, TrainingArguments


@dataclass
class ScriptArguments:
    terminate_at: int = -1


class Terminate(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == script.terminate_at:
            os.kill(os.getpid(), signal.SIGTERM)


def collate(rows):
    ids = torch.stack(rows)
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 32), "labels": ids}


# Outside the guard, so a spawned worker parses the flags again.
parser = HfArgumentParser((ScriptArguments, TrainingArguments))
script, args = parser.parse_yaml_file(sys.argv[1]) if len(sys.argv) == 2 else parser.parse_args_into_dataclasses()

if __name__ == "__main__":
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=33, **sizes))
    trainer = Trainer(model, args, collate, list(torch.randint(4, 24, (32, 8))), callbacks=[Terminate])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    print("ranks:", args.world_size)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
