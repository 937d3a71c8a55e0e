"""The built wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, pretrain_flags, read_json, write_fasta


@pytest.mark.hub
def test_the_commands_run_from_a_wheel_without_the_extras(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "hf_lr_extras", source / "hf_lr_extras")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    modules = [{path.relative_to(root) for path in root.glob("hf_lr_extras/**/*.py")} for root in (site, ROOT)]
    assert modules[0] == modules[1] and (site / "hf_lr_extras/py.typed").exists()

    (site / "sitecustomize.py").write_text("import sys; sys.modules.update(numba=None, deepspeed=None)")
    write_fasta(tmp_path / "a.fasta")
    for words in (["preview", "--model_size=8M", "-o", "a.png"], ["pretrain", *pretrain_flags("a.fasta", "out")]):
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([site / "bin/hf-lr-extras", *words], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "a.png").exists() and read_json(tmp_path, "out/train_results.json")["global_step"] == 8
