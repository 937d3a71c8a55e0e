"""The private names that ``trainer/hooks.py`` relies on. If one moves, an override would silently stop running."""

import inspect

import pytest
import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

from hf_lr_extras.trainer.hooks import Hooks

STOCK = inspect.getsource(transformers.Trainer)
OVERRIDES = {
    "_hp_search_setup": ["trial"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn", "is_training"],
    "_prepare_for_training": ["max_steps"],
    "_run_epoch": ["model", "epoch", "train_dataloader"],
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_finalize_training": [],
    "_clip_grad_norm": ["model"],
    "_get_grad_norm": ["model", "grad_norm"],
    "_get_learning_rate": [],
    "_maybe_log_save_evaluate": ["tr_loss", "grad_norm", "model", "trial"],
    "_save_checkpoint": ["model", "trial"],
    "_init_training_state": ["max_steps"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_issue_warnings_after_load": ["load_result"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
}


def test_every_override_is_listed():
    private = {name for name in vars(Hooks) if not name.startswith("__")}
    assert private & set(dir(transformers.Trainer)) == set(OVERRIDES)


@pytest.mark.parametrize(("name", "parameters"), OVERRIDES.items())
def test_the_stock_trainer_still_calls_it(name, parameters):
    stock = list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:]
    assert stock[: len(parameters)] == parameters
    assert f"self.{name}(" in STOCK


def test_the_order_of_an_update():
    calls = ["_clip_grad_norm(", "_get_grad_norm(", "optimizer.step()", "_get_learning_rate()", "lr_scheduler.step()"]
    places = [STOCK.index(f"self.{call}") for call in calls]
    assert places == sorted(places)


def test_the_attributes_that_we_set():
    assert "self._created_lr_scheduler" in STOCK and "def _get_output_dir(" in STOCK
    assert "self._push_from_checkpoint(output_dir)" in STOCK and "self._loss_shifts_labels =" in STOCK
    assert "self._tr_loss.item()" in STOCK and "self._trial = trial" in STOCK and "is_training=True" in STOCK
    assert "for _ in range(num_processes)" in inspect.getsource(AcceleratedScheduler.step)
    assert "self.base_dataloader.__iter__()" in inspect.getsource(DataLoaderShard.__iter__)
    assert "self._is_overflow" in inspect.getsource(AcceleratedOptimizer.step_was_skipped.fget)
    assert "self.__has_overflow__" in inspect.getsource(DeepSpeedOptimizerWrapper.step_was_skipped.fget)
    assert "self._setup_devices" in inspect.getsource(transformers.TrainingArguments.device.fget)
