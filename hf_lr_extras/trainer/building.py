"""From a plan to a torch optimizer and scheduler."""

import inspect
from collections.abc import Callable
from typing import Any

import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers.training_args import OptimizerNames

from hf_lr_extras.optim.groups import Split
from hf_lr_extras.plan.agreement import adam_settings, agreed
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.scheduler import Scheduler, initial_rate
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.overriding import overriding


def class_and_settings(plan: Plan, args: Any, model: Any, other: Callable[..., Any]) -> tuple[Any, Any]:
    """The optimizer's class and settings. ``other`` is ``get_optimizer_cls_and_kwargs`` of the trainer that we extend.

    That method knows only stock names. So it is asked for AdamW, and what it adds or changes, such as parameter
    groups, is applied to our optimizer.
    """
    kind, settings, _ = plan.optimizer
    if kind is None:
        return other(args, model)
    with overriding(args, optim=OptimizerNames.ADAMW_TORCH, optim_args=None):
        stock_class, stock_settings = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        their_class, their_settings = other(args, model)
    if their_class is not stock_class:
        if "optim" in plan.typed or "optimizer_config" in plan.typed:
            raise InputError(f"optim is {kind.name}, but this trainer always uses {their_class.__name__}")
        return their_class, their_settings
    optimizer_class, settings = kind.class_and_settings(settings, model)
    return optimizer_class, settings | {k: v for k, v in their_settings.items() if v != stock_settings.get(k)}


def with_flags(given: tuple[Any, Any], plan: Plan, counts_as_typed: bool) -> tuple[Any, Any]:
    """``optimizer_cls_and_kwargs`` with the rate, and with the typed ``adam_*`` flags that the class takes."""
    (kind, settings), place = given, "optimizer_cls_and_kwargs"
    typed = {name: getattr(plan.flags, name) for name in plan.typed if counts_as_typed}
    accepted = inspect.signature(kind).parameters
    fed_by = {"betas": {"adam_beta1", "adam_beta2"}, "eps": {"adam_epsilon"}}
    own_defaults = {key: accepted[key].default for key in fed_by.keys() & accepted if fed_by[key] & typed.keys()}
    passed, _ = adam_settings(plan.flags, typed, {place: settings}, own_defaults, flag_defaults_hold=False)
    if "lr" in accepted:
        rate = agreed("lr", {"learning_rate": typed.get("learning_rate"), place: settings.get("lr")})
        passed["lr"] = plan.flags.learning_rate if rate is None else rate
    return kind, settings | passed


def unscaled_rates(optimizer: Optimizer) -> list[float]:
    return [
        split.unscaled_lr if (split := Split.of(group)) else initial_rate(group) for group in optimizer.param_groups
    ]


def build_scheduler(plan: Plan, optimizer: Optimizer, stock: Any) -> Any:
    """The scheduler for ``optimizer``. ``stock`` is the one that transformers built, if the plan names one of its."""
    if (cooldown := plan.record.cooldown) is not None:
        if len(cooldown.rates) != len(optimizer.param_groups):
            raise InputError("the checkpoint to cool down from has another optimizer or other groups than this run")
        return Scheduler(optimizer, [cooldown] * len(cooldown.rates), cooldown.rates)
    rule_curves = plan.rule_curves()
    if type(stock) not in (LambdaLR, type(None)):
        if any(rule_curves):
            raise InputError(f"lr_groups cannot give a group its own schedule under {plan.flags.lr_scheduler_type}")
        for group in optimizer.param_groups:  # A resume scales the rate by any change of initial_lr.
            group.setdefault("initial_lr", group["lr"])
        return stock

    main, peak = plan.schedule and plan.curve(), plan.peak_lr
    ratios = [rate / peak if peak else 1.0 for rate in unscaled_rates(optimizer)]
    curves, scales = [], []
    for index, (group, ratio) in enumerate(zip(optimizer.param_groups, ratios, strict=True)):
        split = Split.of(group)
        ours = (rule_curves[split.rule] if split and split.has_rule else None) or main
        curves.append(plan.by_update(ours or stock.lr_lambdas[index]))
        scales.append(ratio * (split.factor if split else 1.0) if ours else stock.base_lrs[index])
    return Scheduler(optimizer, curves, scales)
