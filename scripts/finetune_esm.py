"""Fine-tune ESM-2 to predict a number for each protein, with a schedule and layer-wise decay.

The table has the columns sequence, target, set (train or test) and validation (True for rows to validate on), as
FLIP's splits do.

python scripts/finetune_esm.py --train_file three_vs_rest.csv --output_dir runs/gb1 --num_train_epochs 10
"""

import sys
from dataclasses import dataclass

import pandas as pd
import transformers

from hf_lr_extras import Trainer, TrainingArguments
from hf_lr_extras.cli.flags import build_arguments, help_texts, plain_errors, print_help, training_flags
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.arguments import flag

DEFAULTS = {
    "optim": "adamw",
    "learning_rate": 3e-4,
    "lr_scheduler_type": "warmup_cosine",
    "warmup_steps": 0.1,
    "layerwise_lr_decay": 0.8,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "spearman",
}


@dataclass
class Arguments(TrainingArguments):
    train_file: str | None = flag("A CSV with the columns sequence, target, set and validation.")
    model_name_or_path: str = flag("Default: facebook/esm2_t6_8M_UR50D.", "facebook/esm2_t6_8M_UR50D")


def read_splits(file: str, tokenizer: transformers.EsmTokenizer) -> list[list[dict]]:
    """The examples to train, to validate and to test on."""
    try:
        rows = pd.read_csv(file, usecols=["sequence", "target", "set", "validation"], dtype={"target": float})
    except (OSError, ValueError) as error:
        raise InputError(f"train_file: {error}") from None
    is_test, is_validation = rows["set"] == "test", rows["validation"].astype(str).str.lower() == "true"
    splits = [rows[(rows["set"] == "train") & ~is_validation], rows[is_validation & ~is_test], rows[is_test]]
    if len(unused := rows.index[~(is_test | is_validation | (rows["set"] == "train"))]):
        raise InputError(f"{file}, row {unused[0] + 2}: its set is neither train nor test")
    if any(split.empty for split in splits) or rows[["sequence", "target"]].isna().any(axis=None):
        raise InputError(f"{file} needs rows to train, validate and test on, each with a sequence and a target")
    examples = [[{**tokenizer(row.sequence), "labels": row.target} for row in split.itertuples()] for split in splits]
    if any(tokenizer.unk_token_id in example["input_ids"] for split in examples for example in split):
        raise InputError(f"{file} has sequences that the model's tokenizer does not know; are they in its alphabet?")
    return examples


def spearman(result: transformers.EvalPrediction) -> dict[str, float]:
    return {"spearman": pd.Series(result.predictions.ravel()).rank().corr(pd.Series(result.label_ids).rank())}


def main(argv: list[str]) -> None:
    flags = training_flags(argv)
    if "help" in flags or "train_file" not in flags:
        return print_help("finetune_esm.py [CONFIG] [--flag value ...]", __doc__, {"flags": help_texts(Arguments)})
    args = build_arguments(Arguments, DEFAULTS | flags)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path)
    training, validation, test = read_splits(args.train_file, tokenizer)

    transformers.set_seed(args.seed)
    model = transformers.EsmForSequenceClassification.from_pretrained(args.model_name_or_path, num_labels=1)
    trainer = Trainer(model, args, None, training, validation, processing_class=tokenizer, compute_metrics=spearman)
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    results = trainer.predict(test).metrics
    trainer.save_metrics("test", results)
    trainer.log_metrics("test", results)


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
