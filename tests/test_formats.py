"""Files that released versions saved. They must never be written again."""

import shutil

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from hf_lr_extras import Trainer, TrainingArguments
from hf_lr_extras.cli import main
from hf_lr_extras.esm.data.corpus import Corpus
from hf_lr_extras.esm.data.order import Mixture
from hf_lr_extras.esm.data.split import split
from hf_lr_extras.esm.pretraining.batches import Packer, TrainingSteps
from hf_lr_extras.plan import record
from hf_lr_extras.plan.stages import Stage, Stages
from hf_lr_extras.scheduler import unwrap
from tests.helpers import (
    ROOT,
    examples,
    make_trainer,
    pretrain_flags,
    random_masks,
    read_json,
    saved_weights,
    tiny_model,
    write_fasta,
)

SAVED = ROOT / "tests" / "data" / "v1"
SAVED_2 = SAVED.with_name("v2")
SAVED_3 = SAVED.with_name("v3")
SAVED_4 = SAVED.with_name("v4")
needs_the_saving_transformers = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="the run was saved with transformers 5.27, whose names an earlier one lacks",
)


def trainer_for(output, optim, **flags):
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1).bfloat16()
    flags |= {"optim": optim, "lr_scheduler_type": "warmup_linear", "learning_rate": 0.01, "lr_groups": {"cls": 2}}
    return make_trainer(output, model, **flags)


def fifth_step(corpus):
    proteins = split(corpus, None, None, 0.2)[0]
    batch = TrainingSteps(Mixture([proteins], [1], 32, 0), Packer(32, 128), Stages([Stage(0, 0, 64)]))[5].batches[0]
    return {"data": proteins.digest()}, [batch.packed.input_ids.tolist(), batch.labels.tolist()]


@pytest.mark.parametrize("optim", ["radam", "radam_8bit"])
def test_a_checkpoint_opens_whole_and_continues(tmp_path, optim):
    trainer, seen = trainer_for(tmp_path, optim), {}

    def look(*_, **__):
        seen["weights"] = {key: value.clone() for key, value in trainer.model.state_dict().items()}
        state = unwrap(trainer.optimizer).state_dict()["state"]
        saved = torch.load(SAVED / optim / "optimizer.pt")["state"]
        torch.testing.assert_close(state, saved, rtol=0, atol=0)

    trainer.rates.on_train_begin = look
    trainer.train(str(SAVED / optim))
    assert trainer.rates.first == pytest.approx([0.003, 0.002, 0.001])
    for key, weight in load_file(SAVED / optim / "model.safetensors").items():
        assert torch.equal(seen["weights"][key.replace("gamma", "weight").replace("beta", "bias")], weight)


def test_a_corpus_opens_and_gives_its_run_the_same_steps(tmp_path):
    corpus = Corpus(SAVED / "corpus.arrow")
    assert [corpus.sequence(index).tobytes().decode() for index in range(10)] == write_fasta(tmp_path / "a", 10)
    identity, step = fifth_step(corpus)
    assert step == read_json(SAVED, "step.json")
    assert record.read_saved(SAVED)["data"] == identity["data"]


def test_a_later_version_is_refused(tmp_path):
    later = shutil.copytree(SAVED / "radam", tmp_path / "later")
    (later / "hf_lr_extras.json").write_text('{"format_version": 999}')
    with pytest.raises(ValueError, match="saved by a later hf-lr-extras"):
        trainer_for(tmp_path, "radam").train(str(later))


def test_random_masks_go_on_as_they_would_have(tmp_path):
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    trainer = make_trainer(tmp_path, model, {"data_collator": random_masks}, learning_rate=0.01, optim="radam")
    trainer.train(str(SAVED / "masks"))
    trainer.save_model()
    torch.testing.assert_close(saved_weights(tmp_path), load_file(SAVED / "masks_final.safetensors"), rtol=0, atol=1e-7)


@needs_the_saving_transformers
def test_a_stopped_pretraining_run_ends_as_it_would_have_with_the_defaults_of_its_day(tmp_path, monkeypatch):
    """It began with no warm-up. Today's default would put its third step inside one."""
    monkeypatch.chdir(shutil.copytree(SAVED / "pretraining", tmp_path / "copy"))
    flags = {"model_name_or_path": "start", "lr_scheduler_type": "warmup_cosine", "learning_rate": 0.01}
    main(["pretrain", *pretrain_flags("proteins.fasta", "out", max_steps=40, **flags)])
    torch.testing.assert_close(saved_weights("out"), load_file("final.safetensors"), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("checkpoint", "optim"), [("radam_8bit", "radam_8bit"), ("pretraining/out/checkpoint-2", "radam")]
)
def test_pickled_arguments_open(checkpoint, optim):
    values = torch.load(SAVED / checkpoint / "training_args.bin", weights_only=False).to_dict()
    assert (values["optim"], values["learning_rate"]) == (optim, 0.01)


def muon_with_masks(output, **flags):
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    flags |= {"optim": "muon", "optim_args": "precision=float32", "learning_rate": 0.01, "dataloader_num_workers": 1}
    return make_trainer(output, model, {"data_collator": random_masks}, **flags)


def cool_a_fast_run(output):
    main(["pretrain", "--resume_from_checkpoint=out/checkpoint-2", "--cooldown=3", "--tokens_per_step=200", output])


def test_a_checkpoint_of_version_2_ends_as_it_would_have(tmp_path):
    trainer = muon_with_masks(tmp_path)
    trainer.train(str(SAVED_2 / "muon"))
    trainer.save_model()
    torch.testing.assert_close(
        saved_weights(tmp_path), load_file(SAVED_2 / "muon_final.safetensors"), rtol=0, atol=1e-5
    )


@needs_the_saving_transformers
def test_a_fast_run_of_version_2_branches_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED_2 / "pretraining", tmp_path / "copy"))
    cool_a_fast_run("--output_dir=cooled")
    torch.testing.assert_close(saved_weights("cooled"), load_file("final.safetensors"), rtol=0, atol=2e-5)


@needs_the_saving_transformers
@pytest.mark.parametrize("saved", [SAVED, SAVED_2], ids=["version 1", "version 2"])
def test_an_old_run_goes_on_from_any_folder_with_no_flag_repeated(tmp_path, monkeypatch, saved):
    copy = shutil.copytree(saved / "pretraining", tmp_path / "copy")
    write_fasta(tmp_path / "proteins.fasta", seed=9)  # Another file of the same name, in the new working folder.
    monkeypatch.chdir(tmp_path)
    if saved == SAVED:
        main(["pretrain", f"--output_dir={copy}/out"])
    else:
        main(["pretrain", "--resume_from_checkpoint=copy/out/checkpoint-2", "--cooldown=3", "--tokens_per_step=200"])
    result = copy / ("out" if saved == SAVED else "out-cooled-2")
    torch.testing.assert_close(saved_weights(result), load_file(copy / "final.safetensors"), rtol=0, atol=2e-5)


def test_an_old_checkpoint_of_the_trainer_goes_on_with_no_flag_repeated(tmp_path):
    model = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    args = TrainingArguments(tmp_path, use_cpu=True, dataloader_num_workers=1)
    Trainer(model, args, random_masks, examples()).train(str(SAVED_2 / "muon"))
    final = load_file(SAVED_2 / "muon_final.safetensors")
    torch.testing.assert_close(saved_weights(tmp_path / "checkpoint-10"), final, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["muon_bf16", "averaged_bf16"])
def test_a_checkpoint_of_version_3_gives_back_the_weights_that_its_run_trained_on(tmp_path, name):
    model, seen = tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1).bfloat16(), {}
    trainer = make_trainer(tmp_path, model)
    trainer.rates.on_train_begin = lambda *_, **__: seen.update({k: p.clone() for k, p in model.named_parameters()})
    trainer.train(str(SAVED_3 / name))
    torch.testing.assert_close(seen, load_file(SAVED_3 / f"{name}_raw.safetensors"), rtol=0, atol=0)
    assert trainer.rates.first == pytest.approx([0.003, 0.002, 0.001])


def test_muons_state_of_version_3_goes_on_with_three_iterations(tmp_path):
    trainer = muon_with_masks(tmp_path)
    trainer.train(str(SAVED_4 / "muon"))
    trainer.save_model()
    final = load_file(SAVED_4 / "muon_final.safetensors")
    torch.testing.assert_close(saved_weights(tmp_path), final, rtol=0, atol=1e-5)


@needs_the_saving_transformers
def test_a_cooldown_of_version_3_ends_as_it_would_have(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED_3 / "pretraining", tmp_path / "copy"))
    main(["pretrain", "--output_dir=cooled", "--train_file=proteins.fasta"])
    torch.testing.assert_close(saved_weights("cooled"), load_file("final.safetensors"), rtol=0, atol=2e-5)
