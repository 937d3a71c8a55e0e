"""Fine-tune a causal or masked language model on a local text file.

python scripts/train_lm.py --model_name_or_path HuggingFaceTB/SmolLM2-135M --train_file book.txt --output_dir runs/lm \\
    --optim radam --lr_scheduler_type tanh_restarts --lr_scheduler_kwargs '{"cycle_steps": "1 epoch"}'
"""

import sys
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import datasets
import transformers

from hf_lr_extras import Trainer, TrainingArguments
from hf_lr_extras.cli.flags import build_arguments, help_texts, plain_errors, print_help, training_flags
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.arguments import flag


@dataclass
class Arguments(TrainingArguments):
    model_name_or_path: str | None = flag("The model to fine-tune.")
    train_file: str | None = flag("Plain text, or .jsonl, .csv or .parquet with a text column.")
    masked: bool = flag("Train a masked language model, not a causal one.", False)
    block_size: int = flag("Tokens in one example. Default: 256.", 256)


def load_blocks(args: Arguments, tokenizer: transformers.PreTrainedTokenizerBase) -> datasets.Dataset:
    """The file's text, joined and cut into examples of ``block_size`` tokens."""
    file = Path(args.train_file)
    if not file.is_file() or not file.stat().st_size:
        raise InputError(f"train_file: {file} is missing or empty")
    kind = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}.get(file.suffix, "text")
    options = {"encoding": "utf-8-sig", "keep_linebreaks": True} if kind == "text" else {}
    rows = datasets.load_dataset(kind, data_files=str(file), split="train", **options)
    if "text" not in rows.column_names:
        raise InputError(f"train_file: {file} has no column named text, only {', '.join(rows.column_names)}")
    size = args.block_size

    def cut(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = list(chain.from_iterable(tokenizer([text or "" for text in batch["text"]])["input_ids"]))
        return {"input_ids": [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]}

    blocks = rows.map(cut, batched=True, batch_size=10_000, remove_columns=rows.column_names)
    if not len(blocks):
        raise InputError(f"train_file: {file} has fewer tokens than block_size ({size})")
    return blocks


def main(argv: list[str]) -> None:
    flags = training_flags(argv)
    if "help" in flags:
        return print_help("train_lm.py [CONFIG] [--flag value ...]", __doc__, {"flags": help_texts(Arguments)})
    args = build_arguments(Arguments, flags)
    if not (args.model_name_or_path and args.train_file):
        raise InputError("give --model_name_or_path and --train_file")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path)
    with args.main_process_first():
        blocks = load_blocks(args, tokenizer)

    transformers.set_seed(args.seed)
    kind = transformers.AutoModelForMaskedLM if args.masked else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(args.model_name_or_path, dtype="float32")
    if args.masked:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    else:
        collator, blocks = transformers.default_data_collator, blocks.map(lambda row: {"labels": row["input_ids"]})
    trainer = Trainer(model, args, collator, blocks, processing_class=tokenizer)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
