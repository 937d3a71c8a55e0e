"""The state of callbacks in a resumed run."""

from typing import Any

from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_callback import ExportableState


def restore_callbacks(state: TrainerState, callbacks: list[Any], control: Any) -> None:
    """Give callbacks the attributes that they saved. Their constructors' arguments stay as given now."""
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    for name, saved in state.stateful_callbacks.items():
        alike = [callback for callback in stateful if type(callback).__name__ == name]
        # For several of one class, transformers appends all their states at every save.
        newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, exported in zip(alike, newest, strict=False):
            for attribute, value in exported.get("attributes", {}).items():
                setattr(callback, attribute, value)
    state.stateful_callbacks = TrainerState(stateful_callbacks=[*stateful, control]).stateful_callbacks


def has_ended(state: TrainerState, callbacks: list[Any]) -> bool:
    """Whether the saved run had made its last step. The stock loop would make one more."""
    stoppers = (callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback))
    out_of_patience = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return out_of_patience or state.global_step >= state.max_steps
