import random

import pytest
import transformers

from hf_lr_extras.esm.model.loading import build_tokenizer, new_config
from scripts.finetune_esm import main
from tests.helpers import read_json


def test_it_learns_to_count_a_residue(tmp_path):
    transformers.set_seed(0)
    transformers.EsmForMaskedLM(new_config(1, 32, 2)).save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    draw = random.Random(0)
    sequences = ["".join(draw.choices("KW", k=12)) for _ in range(200)]
    places = ["train,"] * 140 + ["train,True"] * 20 + ["test,"] * 40
    rows = (f"{each},{each.count('W') / 6 - 1},{place}\n" for each, place in zip(sequences, places, strict=True))
    (tmp_path / "a.csv").write_text("sequence,target,set,validation\n" + "".join(rows))
    flags = [f"--model_name_or_path={tmp_path}/model", f"--output_dir={tmp_path}/out", "--use_cpu"]
    main([*flags, f"--train_file={tmp_path}/a.csv", "--learning_rate=3e-3"])
    results = read_json(tmp_path, "out/test_results.json")
    assert results["test_spearman"] > 0.9 and results["test_loss"] < 0.05

    (tmp_path / "a.csv").write_text("sequence,target\nMKT,1\n")
    with pytest.raises(ValueError, match=r"train_file: .*set"):
        main([*flags, f"--train_file={tmp_path}/a.csv"])
    (tmp_path / "a.csv").write_text("sequence,target,set,validation\nMd,1,train,\nMK,1,train,True\nMK,1,test,\n")
    with pytest.raises(ValueError, match="tokenizer does not know"):
        main([*flags, f"--train_file={tmp_path}/a.csv"])
    (tmp_path / "a.csv").write_text("sequence,target,set,validation\nMK,1,train,\nMK,1,Train,\n")
    with pytest.raises(ValueError, match="row 3: its set is neither train nor test"):
        main([*flags, f"--train_file={tmp_path}/a.csv"])
