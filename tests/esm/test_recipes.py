"""The fast recipe and its parts, shapes of one's own, and lengths in time."""

import json
import re
import time

import pytest
import torch
import transformers

from hf_lr_extras.cli import main
from hf_lr_extras.esm.pretraining import fast, timing
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from tests.helpers import SAMPLE, assert_same, logged, read_json, saved_weights, stopped_at


def card(folder):
    return json.loads(re.search("```json\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1])


@pytest.fixture
def batches(monkeypatch):
    """Those that are trained on."""
    seen, summed_loss = [], EsmTrainer.summed_loss
    monkeypatch.setattr(EsmTrainer, "summed_loss", lambda *args: seen.append(args[-1]) or summed_loss(*args))
    return seen


def test_fast_learns_more_than_paper_from_real_proteins_and_is_evaluated_on_the_same_targets(run):
    flags = {"train_file": SAMPLE, "max_steps": "200k tokens", "tokens_per_step": None, "tokens_per_batch": None}
    paper, quick = (read_json(run(name, recipe=name, **flags), "eval_results.json") for name in ("paper", "fast"))
    assert quick["eval_loss"] < paper["eval_loss"] - 0.01 and quick["eval_targets"] == paper["eval_targets"]


def test_any_flag_overrides_its_part_of_the_recipe(run):
    whole = card(run("whole", recipe="fast"))
    assert (whole["optim"], whole["initialization"], whole["mlm_probability"]) == ("muon", "local", [0.4, 0.2])
    parts = {"optim": "radam", "lr_scheduler_type": "esm2", "learning_rate": 2e-3, "mlm_probability": 0.15}
    assert_same(run("undone", recipe="fast", initialization="stock", **parts), run("paper"))


def test_the_rule_gives_the_rate_from_the_width_and_the_batch_from_the_length(run):
    assert [fast.settings(width)["learning_rate"] for width in (128, 512)] == [1.5e-3, 7.5e-4]
    assert [fast.tokens_per_step(tokens, 256) for tokens in (1e3, 2e6, 2e8)] == [1024, 2048, 20_480]
    flags = {"recipe": "fast", "tokens_per_step": None, "save_steps": 2}
    out = run(max_steps="1 epoch", **flags)
    assert card(out)["tokens_per_step"] == 1024


def test_a_fast_run_resumes_exactly_and_keeps_its_batch_when_it_is_lengthened(run, monkeypatch, device):
    flags = {"recipe": "fast", "tokens_per_step": None, "save_steps": 3, "use_cpu": device == "cpu"}
    whole = run("whole", **flags)
    stopped = stopped_at(whole, 3)
    monkeypatch.setattr(fast, "tokens_per_step", lambda *_: 2000)
    assert_same(run(stopped, **flags), whole)
    assert card(run(stopped, max_steps=9, **flags))["tokens_per_step"] == 1024
    with pytest.raises(SystemExit, match="recipe was fast"):
        run(stopped, recipe="paper")


def test_local_heads_start_by_looking_at_neighbours_in_the_stock_model(run):
    out = run(initialization="local", learning_rate=0, max_steps=1)
    model = transformers.EsmForMaskedLM.from_pretrained(out, attn_implementation="eager")
    ids = torch.randint(4, 24, (1, 61), generator=torch.Generator().manual_seed(0))
    first, second = (layer[0, :, 30] for layer in model(ids, output_attentions=True).attentions)
    for head, nearest in ((first[0], (28, 29)), (first[1], (31, 32)), (second[0], (26, 27)), (second[1], (33, 34))):
        assert head.argmax() in nearest and head[25:36].sum() > 0.95
    assert abs(first[2].argmax() - 30) <= 1
    torch.testing.assert_close(first[3], torch.full((61,), 1 / 61), rtol=0.1, atol=0)


def test_no_head_of_the_fast_recipe_is_dead(run):
    start, end = (
        saved_weights(run(str(rate), recipe="fast", learning_rate=rate, weight_decay=0)) for rate in (0, 1e-3)
    )
    for name in (name for name in start if name.endswith(("query.weight", "key.weight"))):
        assert (end[name] - start[name]).abs().amax(1).min() > 0


def test_scaled_weights_start_at_the_size_that_their_inputs_call_for(run):
    weights = saved_weights(run(initialization="scaled", learning_rate=0, max_steps=1))
    layer = {name.partition("layer.1.")[2]: tensor for name, tensor in weights.items()}
    assert layer["attention.self.query.weight"].std() == pytest.approx(128**-0.5, rel=0.03)
    assert not layer["output.dense.weight"].any() and not layer["attention.output.dense.weight"].any()


@pytest.mark.parametrize(("flag", "shares"), [(0.3, [0.3] * 4), ("0.5 to 0.1", [0.5, 0.4, 0.3, 0.2])])
def test_the_share_of_targets(run, batches, flag, shares):
    run(mlm_probability=flag, max_steps=4, tokens_per_step=8000, tokens_per_batch=9000)
    residues = [(batch.packed.input_ids > 3).sum() for batch in batches]
    assert [(batch.labels >= 0).sum() / count for batch, count in zip(batches, residues, strict=True)] == pytest.approx(
        shares, abs=0.015
    )


def test_a_shape_of_ones_own_is_known_by_its_content(run, tmp_path, caplog):
    shape = {"num_hidden_layers": 1, "hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40}
    (tmp_path / "shape.json").write_text(json.dumps(shape))
    out = run(model_size=tmp_path / "shape.json")
    assert read_json(out, "config.json").items() >= shape.items()
    assert saved_weights(out)["esm.encoder.layer.0.intermediate.dense.weight"].shape == (40, 24)
    assert_same(run("from_saved", model_size=out / "config.json"), out)
    run(model_size=(tmp_path / "shape.json").rename(tmp_path / "moved.json"))
    assert "is finished" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 25}, "multiple of twice"),
        ({"hiden_dropout_prob": 0}, "Did you mean 'hidden_dropout_prob'"),
        ({"position_embedding_type": "rope"}, "position_embedding_type"),
        ({"position_embedding_type": "absolute", "max_position_embeddings": 32}, "only 30 positions"),
        ({"hidden_dropout_prob": 2.0}, "hidden_dropout_prob"),
        ({"vocab_size": 30522}, "vocab_size is 30522"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
    ],
)
def test_a_bad_shape_is_named(run, tmp_path, changes, message):
    shape = {"num_hidden_layers": 1, "hidden_size": 24, "num_attention_heads": 3}
    (tmp_path / "shape.json").write_text(json.dumps(shape | changes))
    with pytest.raises(SystemExit, match=message):
        run(model_size=tmp_path / "shape.json")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only work moves: a millisecond for each token of a forward pass, and two for a backward pass."""
    now, forward = [1.0], EsmTrainer.__module__

    def tick(tokens):
        now[0] += tokens / 1000

    def scored(model, batch):
        tick(tokens := len(batch.packed.input_ids))
        loss, correct = score_batch(model, batch)
        if loss.requires_grad:
            loss.register_hook(lambda _: tick(2 * tokens))
        return loss, correct

    score_batch = timing.score_batch
    monkeypatch.setattr(f"{forward}.score_batch", scored)
    monkeypatch.setattr(timing, "score_batch", scored)
    monkeypatch.setattr(timing, "_now", lambda _: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    "flags", [{}, {"eval_steps": 5, "validation_share": 0.5}, {"recipe": "fast", "tokens_per_step": None}], ids=str
)
def test_a_length_in_time_ends_within_a_tenth_of_it(run, clock, flags):
    run(max_steps="2 minutes", **{"tokens_per_batch": 1024} | flags)
    assert clock[0] == pytest.approx(120, rel=0.1)


def test_a_timed_run_is_the_run_of_that_many_steps_and_resumes_without_timing_again(run, clock, monkeypatch):
    timed = run("timed", max_steps="30 seconds", save_steps=10)
    steps = read_json(timed, "train_results.json")["global_step"]
    assert_same(timed, run("counted", max_steps=steps))
    monkeypatch.setattr(timing, "steps_in", lambda *_: 15)
    assert_same(run(stopped_at(timed, 10), max_steps="30 seconds", save_steps=10), timed)
    main(["pretrain", f"--resume_from_checkpoint={timed}/checkpoint-10", "--cooldown=2"])
    assert read_json(f"{timed}-cooled-10", "train_results.json")["global_step"] == 12


def test_trial_steps_are_only_for_a_time_and_cannot_change_a_weight(run, clock, monkeypatch):
    def overflowing(model, batch):
        trials.append(batch)
        loss, correct = score_batch(model, batch)
        return loss * torch.inf, correct

    trials, score_batch = [], timing.score_batch
    monkeypatch.setattr(timing, "score_batch", overflowing)
    start = run("start", learning_rate=0, recipe="fast")
    assert not trials
    assert_same(run(max_steps="20 seconds", learning_rate=0, recipe="fast"), start)
    assert trials


def test_people_get_lines_and_trackers_get_everything(run, capsys):
    out = run(logging_steps=4)
    printed = capsys.readouterr().out
    assert f"step 4/8  loss {logged(out, 'loss')[4]:.3f}" in printed and "{" not in printed
    assert f"step 8  validation loss {logged(out, 'eval_loss')[8]:.4f}" in printed
    assert list(logged(out, "grad_norm")) == [4, 8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"recipe": "fsat"}, "Did you mean 'fast'"),
        ({"recipe": "fast", "model_name_or_path": "any"}, "for a new model"),
        ({"mlm_probability": 15}, "mlm_probability"),
        ({"mlm_probability": "0.3 to"}, "mlm_probability"),
        ({"max_steps": "2 hours", "warmup_steps": "5 minutes"}, "warmup_steps"),
        ({"max_steps": "2 hours", "lr_scheduler_kwargs": '{"min_lr": 1}'}, "min_lr"),
    ],
)
def test_bad_settings_are_refused_before_any_trial_step(run, monkeypatch, flags, message):
    monkeypatch.delattr(timing, "measure")
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        run(**flags)
