"""The peer of recipes.py: the stock Trainer, model and collator, with AdamW and batches grouped by length."""

import argparse
import random

import torch
import transformers

from hf_lr_extras.esm import read_sequences
from hf_lr_extras.esm.model.alphabets import CLS, EOS, ESM2
from hf_lr_extras.esm.model.loading import build_tokenizer, new_config
from hf_lr_extras.esm.pretraining.presets import PRESETS


def examples_for(options: argparse.Namespace) -> list[dict]:
    """Random crops of random proteins, as many as hold the run's tokens."""
    sequences = [sequence for _, sequence in read_sequences(options.train_file)]
    random.shuffle(sequences)
    ids_of, examples, tokens = {token: index for index, token in enumerate(ESM2.tokens)}, [], 0
    while tokens < options.tokens:
        ids = [CLS, *map(ids_of.get, sequences[len(examples) % len(sequences)]), EOS]
        start = random.randint(0, max(len(ids) - options.max_length, 0))
        examples.append({"input_ids": ids[start : start + options.max_length]})
        tokens += len(examples[-1]["input_ids"])
    return examples


def main(options: argparse.Namespace) -> None:
    transformers.set_seed(options.seed)
    examples, tokenizer = examples_for(options), build_tokenizer()
    args = transformers.TrainingArguments(
        options.output_dir,
        per_device_train_batch_size=round(options.tokens_per_step * len(examples) / options.tokens),
        train_sampling_strategy="group_by_length",
        num_train_epochs=1,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        adam_beta2=0.98,
        weight_decay=0.01,
        seed=options.seed,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
    )
    model = transformers.EsmForMaskedLM(new_config(*PRESETS[options.model_size].shape))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = transformers.Trainer(model, args, collator, examples, processing_class=tokenizer)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train_file", "output_dir", "model_size"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("tokens", "tokens_per_step", "max_length", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--learning_rate", type=float, required=True)
    main(parser.parse_args())
