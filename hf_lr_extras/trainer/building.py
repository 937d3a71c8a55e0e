"""From a recipe to a torch optimizer and scheduler."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hf_lr_extras.log import logger
from hf_lr_extras.radam.optimizer import RAdam
from hf_lr_extras.scheduler import Scheduler, initial_rate, peak_and_ratios
from hf_lr_extras.schedules import Run
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import advice, groups
from hf_lr_extras.trainer.recipe import Recipe

_CLASSES = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}


def optimizer_class_and_settings(recipe: Recipe, model: nn.Module | None) -> tuple[type[Optimizer], dict[str, Any]]:
    settings = dict(recipe.optimizer_settings or {})
    if recipe.flags.optim == "adagrad" and settings["eps"] == 0:
        # The smallest gradient whose square does not vanish: it changes no real update, and 0 never becomes 0/0.
        dtypes = {p.dtype for p in model.parameters() if p.requires_grad} if model is not None else set()
        settings["eps"] = max(torch.finfo(dtype).tiny for dtype in dtypes | {torch.float32}) ** 0.5
    return _CLASSES.get(recipe.flags.optim, RAdam), settings


def with_flags(named: tuple[Any, Any], recipe: Recipe, given: Mapping[str, Any]) -> tuple[Any, Any]:
    """``optimizer_cls_and_kwargs`` with the rate, and with the other flags that were given and that the class takes."""
    (kind, settings), flags = named, recipe.flags
    accepted = inspect.signature(kind).parameters
    passed: dict[str, Any] = {"lr": flags.learning_rate} if "lr" in accepted else {}
    for key, names, value in (
        ("lr", ["learning_rate"], flags.learning_rate),
        ("betas", ["adam_beta1", "adam_beta2"], (flags.adam_beta1, flags.adam_beta2)),
        ("eps", ["adam_epsilon"], flags.adam_epsilon),
    ):
        if key in accepted and (typed := [name for name in names if name in given]):
            passed[key], own = value, settings.get(key, value)
            if own is not None and (tuple(own) if isinstance(own, list) else own) != value:
                raise InputError(f"{key} is given twice: {typed[0]} says {value}, optimizer_cls_and_kwargs says {own}")
    return kind, passed | settings


def _unscaled_rates(optimizer: Optimizer) -> list[float]:
    return [g[groups.KEY]["unscaled_lr"] if groups.KEY in g else initial_rate(g) for g in optimizer.param_groups]


def build_scheduler(recipe: Recipe, optimizer: Optimizer, run: Run, stock: Any) -> Any:
    """The scheduler for ``optimizer``. ``stock`` is the one that transformers built, if the recipe names one of its."""
    about = [group.get(groups.KEY, {}) for group in optimizer.param_groups]
    own = [recipe.rules[a["rule"]].schedule if a.get("rule", -1) >= 0 else None for a in about]
    if stock is not None and type(stock) is not LambdaLR:
        if any(own):
            raise InputError(f"lr_groups cannot give a group its own schedule under {recipe.flags.lr_scheduler_type}")
        for group in optimizer.param_groups:  # A resume scales the rate by any change of this.
            group.setdefault("initial_lr", group["lr"])
        return stock

    peak, ratios = peak_and_ratios(_unscaled_rates(optimizer))
    run = replace(run, peak_lr=peak)
    scales = [ratio * a.get("factor", 1.0) for ratio, a in zip(ratios, about, strict=True)]
    curves: list[Any] = [recipe.resolve(run)] * len(scales) if stock is None else list(stock.lr_lambdas)
    for index, schedule in enumerate(own):
        if schedule is not None:
            curves[index] = schedule.resolve_continuing(run)
        elif stock is not None:
            scales[index] = stock.base_lrs[index]
    return Scheduler(optimizer, curves, scales)


def announce(recipe: Recipe, optimizer: Optimizer, run: Run, stock_warmup: int) -> str:
    """Log and return the resolved schedule in one line, and warn where the run is too short."""
    run = replace(run, peak_lr=max(_unscaled_rates(optimizer)))
    assert run.steps is not None
    if recipe.schedule is None:
        settings = {"peak_lr": run.peak_lr, "warmup_steps": stock_warmup, **recipe.stock_settings()}
        text = f"{recipe.flags.lr_scheduler_type}({', '.join(f'{k}={v}' for k, v in settings.items())})"
        outline = [(0, "warm-up"), (stock_warmup, "schedule")]
    else:
        schedule = recipe.resolve(run)
        text, outline = str(schedule), schedule.outline()
    for rule in recipe.rules:
        text += (
            f"; {rule.pattern!r}: {rule.schedule.resolve_continuing(run) if rule.schedule else f'x{rule.multiplier:g}'}"
        )
    logger.info("Schedule for %s steps: %s", f"{run.steps:,}", text)
    for caution in advice.cautions(outline, run.steps, advice.radam_beta2(recipe)):
        logger.warning(caution)
    return text
