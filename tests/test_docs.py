"""The examples of the docs, run as written. Only the size of a pretraining run is cut down."""

import gzip
import re
import shlex
import sys
import types
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch

from hf_lr_extras.cli import main
from hf_lr_extras.cli.curves import drawing, read_saved_flags
from hf_lr_extras.optim.registry import OPTIMIZERS
from hf_lr_extras.schedules import SCHEDULES
from tests.helpers import ROOT, examples, read_json, tiny_model, write_fasta
from tests.study.quadratic import write_folder

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FEWER_STEPS = {"500": "2", "1000": "4", "1500": "6", "2000": "8"}
SMALL = ["--max_length=32", "--tokens_per_step=256", "--save_steps=2", "--use_cpu", "--disable_tqdm"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    ours = [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["hf-lr-extras"]]
    return [words for words in ours if words[0] != "run"]  # run takes over its process; tests/run has those examples.


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The files that the examples name. A YAML block's first line is its name."""
    monkeypatch.chdir(tmp_path)
    for block in (block for page in PAGES for block in blocks(page, "yaml")):
        Path(block.split()[1]).write_text(block)
    write_fasta(Path("test.fasta"), 12)
    Path("proteins.fasta.gz").write_bytes(gzip.compress(Path("test.fasta").read_bytes()))
    Path("clusters.tsv").write_text("".join(f"p{index // 2 * 2}\tp{index}\n" for index in range(12)))
    write_fasta(Path("family.fasta"), 12, seed=1)
    for peak in ("5e-4", "1e-3", "2e-3"):  # A run of a few steps gives no forecast.
        write_folder(Path(f"short-{peak}"), float(peak))
    Path("wild_type.fasta").write_text(">wild\nMKTAYIAKQRQISFVKSHFSRQ\n")
    Path("assay.csv").write_text(*blocks(ROOT / "docs/scoring.md", "csv"))
    with mock.patch.dict(SCHEDULES), mock.patch.dict(OPTIMIZERS):
        yield


def pages_with(examples_of):
    found = {page: str(examples_of(page)) for page in PAGES if examples_of(page)}
    marks = {page: [pytest.mark.hub] if "facebook/" in text else [] for page, text in found.items()}
    return [pytest.param(page, marks=marks[page], id=page.name) for page in found]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("page", pages_with(lambda page: blocks(page, "python")))
def test_python_examples_train_the_model(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    vars(module).update(model=tiny_model(), data=examples(), loader=torch.utils.data.DataLoader(examples(), 4))
    for block in blocks(page, "python"):
        exec(block, vars(module))
    if page.name == "data.md":
        assert module.longest == max(map(len, write_fasta(Path("test.fasta"), 12)))
    elif page.name == "forecasting.md":
        assert module.args.max_steps == len(module.curve.loss) == 5000
    elif page.name == "scoring.md":
        assert module.scores.shape == (3,) and module.vectors.shape == (12, 320)
    else:
        assert not torch.equal(next(module.model.parameters()).cpu(), next(tiny_model().parameters()))


@pytest.mark.parametrize("page", pages_with(commands))
def test_a_pages_commands_run_in_turn(page, capsys):
    for command, *words in commands(page):
        if command != "preview":
            words = [re.sub(r"\b\d+$", lambda steps: FEWER_STEPS.get(steps[0], steps[0]), word) for word in words]
        is_sized = command != "pretrain" or "--cooldown" in words
        main([command, *words, *([] if is_sized else SMALL)])
        assert {"preview": "last update", "compare": "loss, best"}.get(command, "") in capsys.readouterr().out
        for flag, output in pairwise(words):
            assert flag not in ("--output", "--output_dir") or Path(output).exists()
            if (command, flag) == ("pretrain", "--output_dir"):
                assert read_json(output, "eval_results.json")["eval_targets"] > 0
                trains = "--train_file" in words and "--do_eval" not in words
                assert Path(output, "model.safetensors").exists() == trains


@pytest.mark.parametrize(
    ("file", "rates"),
    [
        ("hold.yaml", {0: 0, 1000: 2e-4, 2000: 4e-4, 90_000: 4e-4, 95_000: 2e-4, 100_000: 0}),
        ("branch.yaml", {1000: 2e-4, 50_000: 4e-4, 52_500: 2e-4, 55_000: 0}),
        ("rewarm.yaml", {10_000: 4e-4, 55_000: 2.2e-4, 100_000: 4e-5, 100_500: 1.2e-4, 105_000: 2e-4, 150_000: 2e-5}),
        ("saprot.yaml", {1000: 2e-4, 500_000: 4e-4, 2_750_000: 2.2e-4, 5_000_000: 4e-5}),
        ("bionemo.yaml", {2000: 4e-4, 226_000: 2.2e-4, 450_000: 4e-5, 499_999: 4e-5}),
        ("optimizer.yaml", {500: 5e-4, 25_500: 5.05e-4, 50_000: 1e-5}),
        ("parts.yaml", {0: 1e-4, 500: 5e-5}),
    ],
)
def test_recipes_give_the_rates_that_they_describe(file, rates):
    curve = next(iter(drawing(read_saved_flags(file), {}).curves.values()))
    assert {step: curve(step) for step in rates} == pytest.approx(rates, rel=1e-12, abs=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall("^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
