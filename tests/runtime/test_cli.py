import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf

from ortops import _C
from ortops.cli import main
from tests.support.harness import each_device
from tests.support.models import SIZES

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fast", "kernels", "win"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    model = hf.BertModel(hf.BertConfig(**SIZES, vocab_size=len(WORDS), max_position_embeddings=16)).eval()
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    model.save_pretrained(folder / "source")
    tokenizer.save_pretrained(folder / "source")
    # As a process outside the checkout, which takes the installed package.
    done = subprocess.run(
        [sys.executable, "-m", "ortops", "export", "source", "out"],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "tracing BertModel ..." in done.stderr
    assert "4 LayerNorm+residual" in done.stderr
    return model, tokenizer, folder / "out"


@each_device
def test_run_on_text_and_on_arrays(exported, tmp_path, capsys, device):
    model, tokenizer, folder = exported
    texts = ["fast kernels win", "win"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    np.savez(
        tmp_path / "in.npz",
        **{name: ids.int().numpy() for name, ids in inputs.items() if name != "input_ids"},
    )
    np.save(tmp_path / "ids.npy", inputs["input_ids"].numpy())
    from_files = ["--input", f"{tmp_path}/in.npz", "--input", f"input_ids={tmp_path}/ids.npy"]
    for source in (["--text", *texts], from_files + ["--cuda-graph"] * (device == "cuda")):
        assert (
            main(
                [
                    "run",
                    str(folder),
                    *source,
                    "--device",
                    device,
                    "--output",
                    f"{tmp_path}/out.npz",
                    "--repeat",
                    "2",
                ]
            )
            == 0
        )
        saved = torch.from_numpy(np.load(tmp_path / "out.npz")["last_hidden_state"])
        kept = inputs["attention_mask"].bool()
        torch.testing.assert_close(saved[kept], model(**inputs).last_hidden_state[kept])
        printed = capsys.readouterr().out
        assert "last_hidden_state: float32 [2, 5, 32]" in printed
        assert "ms a run" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --text or --input for input_ids tensor(int64) ['batch', 'sequence']"),
        (["--text", "win " * 20], "text 1 has 22 tokens, expected 1 to 16"),
        (["--input", "absent.npz"], "No such file or directory: 'absent.npz'"),
        (["--input", "text.npz"], "text.npz is not a .npy or .npz file"),
        (["--input", "halves.npy"], "pass it as NAME=halves.npy"),
        (["--text", "win", "--input", "input_ids=halves.npy"], "input_ids has dtype float64, expected int64"),
        (["--text", "win", "--output", "absent/out.npz"], "absent, which is not a folder"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--device", "cuda:99"], "CUDA was asked for, but "),
    ],
)
def test_run_errors_are_one_line(exported, tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.npz").write_text("1,2,3")
    np.save("halves.npy", np.full((1, 3), 0.5))
    assert main(["run", str(exported[2]), "--device", "cpu", *arguments]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("ortops: error: ")
    assert message in line


def test_info_works_even_if_onnxruntime_does_not_import(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('half removed')")
    done = subprocess.run(
        [sys.executable, "-m", "ortops", "info"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "LayerNorm, LayerNormGrad, LayerNormQuant, Linear, MatMul" in done.stdout
    assert ", ".join(sorted(_C.OPS)) in done.stdout
    assert "onnxruntime does not import (half removed): run `pip uninstall" in done.stdout
