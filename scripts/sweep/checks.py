"""What the sweep measures of one model."""

import contextlib
import io
import tempfile

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import hf_lr_extras
from scripts.sweep.tiny_models import CLASSES, MELS, PATCH_VALUES, ROWS, VOCABULARY, classes

AGREES = 1e-3
"""The largest relative error of a gradient that counts as rounding."""


def rows_of(batch: dict, rows: list[int]) -> dict:
    return {key: value[rows] if torch.is_tensor(value) else [value[r] for r in rows] for key, value in batch.items()}


def _gradient(model: nn.Module) -> torch.Tensor:
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def large_batch_gradient(model: nn.Module, batch: dict) -> torch.Tensor:
    return one_step(transformers, model, batch, ROWS).gradient


def one_step(library, model: nn.Module, batch: dict, size: int, trainer_class=None, **flags):
    """A step at a rate of 0 over micro-batches of ``size`` rows. Returns the trainer, with the step's ``gradient``."""

    class Capture(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.gradient = _gradient(model)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "remove_unused_columns": False}
        flags = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": 0, "optim": "sgd", "logging_steps": 1} | flags
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": -(-ROWS // size)}
        args = library.TrainingArguments(folder, train_sampling_strategy="sequential", **quiet | split | flags)
        trainer = (trainer_class or library.Trainer)(
            model, args, lambda rows: rows_of(batch, rows), list(range(ROWS)), callbacks=[Capture()]
        )
        trainer.train()
    return trainer


def relative_error(gradient: torch.Tensor, expected: torch.Tensor) -> float:
    return ((gradient - expected).norm() / expected.norm()).item()


def accumulation_error(library, model: nn.Module, batch: dict, expected: torch.Tensor) -> float:
    """The worse of four micro-batches of one row, and of three rows followed by one."""
    return max(relative_error(one_step(library, model, batch, size).gradient, expected) for size in (1, 3))


def why_no_weighting_fits(model: nn.Module, batch: dict, expected: torch.Tensor) -> str | None:
    """Measured without any Trainer. ``None`` means that some weights for the rows' losses would have been right."""
    if relative_error(large_batch_gradient(model, batch), expected) > AGREES:
        return "the forward pass is random"
    alone = []
    for row in range(ROWS):
        model.zero_grad()
        model(**rows_of(batch, [row]))["loss"].backward()
        alone.append(_gradient(model).double())
    columns = torch.stack(alone, 1)
    best = columns @ torch.linalg.lstsq(columns.T @ columns, columns.T @ expected.double()[:, None]).solution
    if relative_error(best[:, 0], expected) <= AGREES:
        return None
    with torch.no_grad():
        together = model(**rows_of(batch, list(range(ROWS))))["logits"]
        apart = torch.cat([model(**rows_of(batch, [row]))["logits"] for row in range(ROWS)])
    if together.shape != apart.shape or not torch.allclose(together, apart, rtol=1e-3, atol=1e-5):
        return "a row's logits depend on the other rows"
    return "the loss couples the rows"


def misplaced_by_muon(model: nn.Module, batch: dict) -> list[str]:
    """The matrices on the wrong side of Muon's split, judged by their modules' types and by telltale sizes."""
    model(**rows_of(batch, list(range(ROWS))))["loss"].backward()
    expected, task = {}, classes()[type(model).__name__]
    output_sizes = {"OBJECT_DETECTION": [CLASSES + 1], "PRETRAINING": [VOCABULARY, PATCH_VALUES], "MULTIPLE_CHOICE": []}
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(module, nn.Embedding):
            expected[weight] = False
        elif isinstance(module, nn.Linear | Conv1D | nn.Conv2d) and weight.grad is not None:
            outputs, inputs = weight.shape[:2] if not isinstance(module, Conv1D) else weight.shape[::-1]
            if (
                outputs in output_sizes.get(task, [VOCABULARY, CLASSES])
                or inputs == MELS
                or (weight.dim() == 4 and inputs == 3)
            ):
                expected[weight] = False
            elif min(outputs, inputs) >= 16 and weight.grad.any():
                expected.setdefault(weight, True)
    state = one_step(hf_lr_extras, model, batch, ROWS, optim="muon").optimizer.state
    named = ((name, param) for name, param in model.named_parameters() if param in expected)
    return [name for name, param in named if ("momentum_buffer" in state[param]) != expected[param]]
