"""Whether a higher or a lower value of a metric is the better one."""

from collections.abc import Iterable

from hf_lr_extras.study.run_log import AVERAGED, RunLog

_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "nll", "bpb", "bpc", "mse", "rmse", "mae", "mape", "wer", "cer"}
_HIGHER_IS_BETTER = {
    *("accuracy", "f1", "precision", "recall", "auc", "spearman", "spearmanr", "pearson", "correlation"),
    *("bleu", "rouge1", "rouge2", "rougel", "rougelsum"),
}


def higher_is_better(metric: str, runs: Iterable[RunLog]) -> bool | None:
    """As a run's ``greater_is_better`` records it, or as the metric is defined; ``None`` if neither tells."""
    for run in runs:
        chosen, direction = run.settings.get("metric_for_best_model"), run.settings.get("greater_is_better")
        names = [prefix + chosen.removeprefix("eval_") for prefix in ("eval_", AVERAGED)] if chosen else []
        if direction is not None and metric in names:
            return bool(direction)
    *qualifiers, name = metric.lower().split("_")
    if {"neg", "negative"} & set(qualifiers) or name not in _LOWER_IS_BETTER | _HIGHER_IS_BETTER:
        return None
    return name in _HIGHER_IS_BETTER
