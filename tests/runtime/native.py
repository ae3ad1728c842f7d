"""Builds examples/embed.c against the installed ONNX Runtime, and runs it, for `make native`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ortops
from tests.support.harness import each_device
from tests.support.released import FOLDER

EXAMPLE = Path(__file__).parents[2] / "examples" / "embed.c"


@pytest.fixture(scope="module")
def embed(tmp_path_factory):
    folder, libraries = tmp_path_factory.mktemp("native"), Path(onnxruntime.__file__).with_name("capi")
    (runtime,) = libraries.glob("libonnxruntime.so.*.*")
    for provider in libraries.glob("libonnxruntime_providers_*"):
        (folder / provider.name).symlink_to(provider)
    (folder / "libonnxruntime.so.1").symlink_to(runtime)  # its name for the loader, which the wheel lacks
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-isystem", os.environ["ORT_INCLUDE"]]
    subprocess.run(["cc", *flags, EXAMPLE, runtime, "-o", folder / "embed"], check=True)
    paths = [
        folder,
        *(Path(entry, "nvidia", "cu13", "lib") for entry in sys.path),
        os.environ.get("LD_LIBRARY_PATH", ""),
    ]
    environment = {"LD_LIBRARY_PATH": ":".join(map(str, paths))}
    return lambda *words: subprocess.run(
        [folder / "embed", *map(str, words)], env=environment, capture_output=True, text=True
    )


@pytest.fixture
def without_bodies(tmp_path):
    """So that only the library can run it."""
    model = onnx.load(FOLDER / "bert" / "model.onnx")
    del model.functions[:]
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@each_device
def test_the_example_runs_our_kernels(embed, without_bodies, device):
    ids = np.array([[5, 17, 42, 8]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    stock = ortops.InferenceSession(FOLDER / "bert", ["CPUExecutionProvider"], kernels=False)
    result = embed(ortops.library_path(), without_bodies, device, *ids[0])
    assert result.returncode == 0, result.stderr
    expected = stock.run(["last_hidden_state"], feed)[0][0, 0]
    np.testing.assert_allclose(np.array(result.stdout.split(), float), expected, atol=1e-5)


def test_an_error_reaches_the_caller(embed, without_bodies):
    result = embed(ortops.library_path(), without_bodies, "cpu", 5, 1000)
    assert result.returncode == 1 and "EmbedLayerNorm: " in result.stderr


def test_the_library_needs_no_python():
    needed = subprocess.run(["ldd", ortops.library_path()], capture_output=True, text=True, check=True).stdout
    assert not any(
        word in line.split()[0]
        for line in needed.splitlines()
        for word in ("python", "torch", "onnx", "cuda")
    )
