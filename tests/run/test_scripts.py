"""Real scripts under ``hf-lr-extras run``, each in a process of its own."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import ROOT, assert_same, logged, read_json

PLAIN = ROOT / "tests/run/plain_script.py"
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
LOOP = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2}
OURS = {"optim": "radam", "optim_args": "kernel=fused", "lr_scheduler_type": "wsd", "ema_decay": 0.5}
OURS |= {"lr_scheduler_kwargs": {"peak_lr": 0.01, "warmup_steps": 2, "decay_steps": 2}, "lr_groups": {"embed": 0.1}}
WSD = [0, 0.005, 0.01, 0.01, 0.01, 0.005]
TEXTS = ["MKT", "MKTAY", "GGA", "LLVAG", "MAG", "KKTA", "YYA", "AGVL"]


def flags(**values):
    return [f"--{name}={json.dumps(each) if isinstance(each, dict) else each}" for name, each in values.items()]


def yaml_file(**values):
    Path("flags.yaml").write_text("".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items()))
    return "flags.yaml"


def rates(folder, key="learning_rate"):
    return list(logged(folder, key).values())


def assert_our_flags_worked(output):
    last = Path(output, "checkpoint-6")
    assert rates(last) == pytest.approx(WSD)
    assert rates(last, "learning_rate/embed") == pytest.approx([0.1 * rate for rate in WSD])
    assert read_json(last, "hf_lr_extras.json")["optim"] == "radam"
    assert Path(last, "raw_weights.pt").exists()  # The model beside them is the average.
    assert_same(output, last)


def write_model_and_data(columns, model="model", data="data"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=33, **sizes)).save_pretrained(model)
    build_tokenizer().save_pretrained(model)
    Path(data).mkdir()
    rows = [{name: TEXTS[index - shift] for shift, name in enumerate(columns)} for index in range(len(TEXTS))]
    Path(data, "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"model_name_or_path": model, "dataset_name": data, "bf16": False, **QUIET}


@pytest.mark.parametrize(("name", "columns"), [("sft", ["text"]), ("dpo", ["prompt", "chosen", "rejected"])])
def test_trl_from_yaml_and_resumed_with_its_flags_left_out(run, name, columns):
    """TRL's defaults for learning_rate and logging_steps neither clash with peak_lr nor override the run's own."""
    inputs, module = write_model_and_data(columns), f"trl.scripts.{name}"
    output = run("-m", module, "--config", yaml_file(**inputs, **LOOP, **OURS, output_dir="whole"))
    assert_our_flags_worked("whole")
    assert "hf-lr-extras" not in output
    run("-m", module, *flags(**inputs, output_dir="resumed", resume_from_checkpoint="whole/checkpoint-3"))
    assert_our_flags_worked("resumed")
    assert_same("resumed", "whole")


def test_trls_default_rate_holds_when_it_is_left_out_and_wins_when_it_is_typed(run):
    sft = ["-m", "trl.scripts.sft", *flags(**write_model_and_data(["text"]), **LOOP, lr_scheduler_type="constant")]
    run(*sft, "--output_dir=default")
    assert rates("default/checkpoint-6") == [2e-5] * 6
    run(*sft, *flags(output_dir="other", learning_rate=1e-3, resume_from_checkpoint="default/checkpoint-3"))
    run(*sft, *flags(output_dir="back", learning_rate=2e-5, resume_from_checkpoint="other/checkpoint-6", max_steps=7))
    assert rates("back/checkpoint-7") == pytest.approx([2e-5] * 3 + [1e-3] * 3 + [2e-5])


def test_a_plain_script_is_terminated_and_resumed_and_what_it_saves_loads_without_us(run, python):
    run(PLAIN, yaml_file(**QUIET, **LOOP, **OURS, output_dir="whole"))
    assert_our_flags_worked("whole")
    run(PLAIN, *flags(**QUIET, **LOOP, **OURS, output_dir="stopped", terminate_at=2), status=143)
    run(PLAIN, *flags(**QUIET, output_dir="stopped", resume_from_checkpoint="stopped/checkpoint-2"))
    assert_same("stopped", "whole")

    Path("load.py").write_text("""
import pathlib, sys, torch, transformers
sys.modules.update({name: None for name in sys.modules if name.startswith("hf_lr_extras")})
for folder in "whole", "whole/checkpoint-3":
    transformers.AutoModelForMaskedLM.from_pretrained(folder)
    args = torch.load(f"{folder}/training_args.bin", weights_only=False)
    assert type(args) is transformers.TrainingArguments and args.to_dict()["optim"] == "radam"
for file in pathlib.Path("whole").rglob("*.pt*"):
    torch.load(file, weights_only=False)
""")
    python("load.py")
    assert "radam" not in python(ROOT / "hf_lr_extras/__main__.py", "compare", "whole", "stopped")
    assert "wsd" in python(ROOT / "hf_lr_extras/__main__.py", "preview", "whole/checkpoint-3")


def test_without_our_flags_a_script_trains_as_with_our_import(run, python):
    stock_import = "from transformers import HfArgumentParser, Trainer, TrainingArguments"
    our_import = "from transformers import HfArgumentParser; from hf_lr_extras import Trainer, TrainingArguments"
    Path("ours.py").write_text(PLAIN.read_text().replace(stock_import, our_import))
    common = flags(**QUIET, **LOOP, gradient_accumulation_steps=2, learning_rate=0.01)
    python("ours.py", *common, "--output_dir=imported")
    run(PLAIN, *common, "--output_dir=plain")
    assert_same("plain", "imported")
    assert read_json("plain/run.json") == read_json("imported/run.json")


def test_two_ranks_resume_exactly(run):
    assert run(PLAIN, *flags(**QUIET, **LOOP, **OURS, output_dir="whole"), ranks=2).count("ranks: 2") == 2
    assert_our_flags_worked("whole")
    run(PLAIN, *flags(**QUIET, output_dir="resumed", resume_from_checkpoint="whole/checkpoint-3"), ranks=2)
    assert_same("resumed", "whole")


def test_a_spawned_process_is_reached_too(run):
    """The spawned process imports transformers afresh, and parses our flags as it imports the script.

    It is handed shared memory, as our data workers are.
    """
    spawning = """
if __name__ == "__main__":
    import multiprocessing
    worker = multiprocessing.get_context("spawn").Process(target=main, args=[multiprocessing.RawValue("b")])
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""
    Path("spawning.py").write_text(PLAIN.read_text().replace('if __name__ == "__main__":', "def main(_):") + spawning)
    assert "built no Trainer" not in run("spawning.py", *flags(**QUIET, **LOOP, **OURS, output_dir="out"))
    assert_our_flags_worked("out")


def test_a_plugins_schedule_and_a_flag_that_the_script_drops(run):
    Path("plugin.py").write_text("""
from hf_lr_extras import Schedule, register_schedule
@register_schedule("halving")
class Halving(Schedule):
    def after_warmup(self, step):
        return self.peak_lr / 2**step
""")
    Path("fixed.py").write_text(
        PLAIN.read_text().replace("    trainer = ", "    args.optim, args.ema_decay = 'sgd', None\n    trainer = ")
    )
    given = flags(**QUIET, **LOOP, lr_scheduler_type="halving", learning_rate=0.5, optim="radam", ema_decay="auto")
    output = run("--plugin", "plugin.py", "fixed.py", *given, "--output_dir=out")
    assert rates("out/checkpoint-6") == [0.5 / 2**step for step in range(6)]
    assert re.findall(r"did not pass (\S+)", output) == ["--optim", "--ema_decay"]


def test_the_classes_that_scripts_derive(run):
    output = run("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/run/under_run.py")
    assert re.search(r"^\d+ passed", output, re.M)


def test_the_commands_in_the_docs(run):
    pages = "".join(page.read_text() for page in (ROOT / "README.md", ROOT / "docs/scripts.md")).replace("\\\n", "")
    Path("sft.yaml").write_text(re.search(r"```yaml\n(# sft.yaml.*?)```", pages, re.S)[1])
    write_model_and_data(["text"], "my-model", "my-data")
    shutil.copy(PLAIN, "train.py")
    commands = dict.fromkeys(
        tuple(shlex.split(line, True)) for line in re.findall("^hf-lr-extras run (.*)", pages, re.M)
    )
    assert len(commands) >= 2
    for number, command in enumerate(commands):
        run(*command, *flags(**QUIET, max_steps=5, bf16=False, output_dir=number))
        assert read_json(str(number), "checkpoint-5/hf_lr_extras.json")["optim"] in ("radam", "muon")
