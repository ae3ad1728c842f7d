"""An export that is killed at any step, or fills the disk, leaves the earlier output whole."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ortops
from ortops import formats
from ortops.export import EagleHead, export_gradients, export_pretrained, to_onnx
from ortops.formats import saving
from ortops.runtime.environment import CPU
from tests.support import decoders
from tests.support.heads import Checkpoint
from tests.support.released import FOLDER, PROMPTS


@pytest.fixture(scope="module")
def install():
    command = [sys.executable, Path(__file__).with_name("installer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as installer:

        def comes_to_its_end(source, destination, killed_at=-1):
            print(json.dumps([str(source), str(destination), killed_at]), file=installer.stdin, flush=True)
            status = int(installer.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return status == 0

        yield comes_to_its_end


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".ortops-")}


def tokens(folder):
    return ortops.Generator(folder, [CPU]).generate(PROMPTS, max_new_tokens=4)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Two folders that share some names. Their weights are external."""
    root = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "_MAX_EMBEDDED_BYTES", 4096)
        llama = decoders.build("llama", vocab_size=259)
        export_pretrained(
            llama, root / "llama", tokenizer=decoders.byte_tokenizer(), check=False, verbose=False
        )
        shutil.copytree(root / "llama", root / "t5")  # so that its weights take a free name
        export_pretrained(decoders.build("t5"), root / "t5", check=False, verbose=False)
    return root / "llama", root / "t5"


def test_a_folder_is_whole_after_a_kill_at_any_step(exports, install, tmp_path):
    earlier, later = exports
    expected, seen = {export: tokens(export) for export in exports}, []
    for step in itertools.count():
        folder = shutil.copytree(earlier, tmp_path / str(step))
        (folder / "notes.txt").write_text("the user's")
        if install(later, folder / "model.onnx", step):
            break
        held = contents(formats.whole_export(folder))
        held.pop("notes.txt", None)
        seen.append(earlier if held == contents(earlier) else later)
        assert held == contents(seen[-1]) and tokens(folder) == expected[seen[-1]]

        with saving.staged(folder / "model.onnx") as stage:  # the next export clears up
            shutil.copytree(later, stage.model.parent, dirs_exist_ok=True)
        assert contents(folder) == contents(later) | {"notes.txt": b"the user's"}
        assert formats.whole_export(folder) == folder
        if seen[-1] == later:
            break
    assert seen.count(earlier) > 10


def test_a_first_export_that_is_killed_does_not_block_the_next(exports, install, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert not install(exports[0], tmp_path / "model.onnx", killed_at=3)
    with pytest.raises(FileNotFoundError, match="export the model again"):
        tokens(tmp_path)
    assert install(exports[0], tmp_path / "model.onnx")
    assert tokens(tmp_path) == tokens(exports[0])


def test_a_file_keeps_its_weights_after_a_kill_at_any_step(install, tmp_path):
    x, results = torch.randn(2, 40), []
    for name in ("earlier", "later"):
        if name == "later":
            shutil.copytree(tmp_path / "earlier", tmp_path / name)
        layer = torch.nn.Linear(40, 40).requires_grad_(False)
        to_onnx(layer, x, tmp_path / name / "model.onnx", external_data=True, verbose=False)
        results.append(layer(x))
    for step in range(3):  # the weights, the model, and the removal of the earlier weights
        folder = shutil.copytree(tmp_path / "earlier", tmp_path / str(step))
        assert not install(tmp_path / "later", folder / "model.onnx", step)
        (y,) = ortops.InferenceSession(folder, [CPU]).run(None, {"input": x.numpy()})
        np.testing.assert_allclose(y, results[step == 2], atol=1e-5)


@pytest.mark.parametrize("layout", ["specforge", "eagle3"])  # in safetensors, and in a pickle
def test_a_draft_head_is_whole_after_a_kill_at_any_step(tmp_path, monkeypatch, layout):
    model = decoders.build("llama")
    folder = Checkpoint(model, layout).save(tmp_path / "head")
    heads = [EagleHead.from_pretrained(folder), EagleHead.for_model(model)]
    left = []  # what a kill before each change of a name would leave

    def watched(change):
        def call(*arguments, **options):
            left.append(shutil.copytree(folder, tmp_path / str(len(left))))
            return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        heads[1].save_pretrained(folder)
    seen = []
    for state in (*left, folder):
        found = EagleHead.from_pretrained(state)
        seen.append(found.settings == heads[1].settings)
        torch.testing.assert_close(found.state_dict(), heads[seen[-1]].state_dict())
        assert found.settings == heads[seen[-1]].settings

        heads[1].save_pretrained(state)  # the next save clears up
        assert contents(state) == contents(folder) and formats.whole_export(state) == state
    assert seen == sorted(seen) and seen.count(False) >= 6 and seen[-1]


@contextlib.contextmanager
def room_for(size):
    """A write past this size fails, as one on a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WRITERS = {
    "file": lambda path: to_onnx(torch.nn.Linear(99, 99), torch.randn(2, 99), path, verbose=False),
    "weights": lambda path: to_onnx(
        torch.nn.Linear(99, 99), torch.randn(2, 99), path, external_data=True, verbose=False
    ),
    "gradients": lambda path: export_gradients(
        torch.nn.Linear(99, 99), torch.randn(2, 99), path, loss=torch.sum, verbose=False
    ),
    "folder": lambda path: export_pretrained(decoders.build("gpt2"), path.parent, verbose=False),
    "optimize": lambda path: ortops.optimize(FOLDER / "bert", path, verbose=False),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk(exports, tmp_path, writer, capsys):
    folder = shutil.copytree(exports[0], tmp_path / "export")
    with pytest.raises(OSError, match=r"model\.onnx could not be written"), room_for(20_000):
        WRITERS[writer](folder / "model.onnx")
    assert sorted(path.name for path in folder.iterdir()) == sorted(contents(exports[0]))
    assert contents(folder) == contents(exports[0])


@pytest.mark.parametrize("too_large", ["weights", "config"])
def test_a_full_disk_keeps_the_earlier_draft_head(tmp_path, too_large):
    model = decoders.build("llama")
    EagleHead.for_model(model, version=1).save_pretrained(tmp_path)
    earlier, head = contents(tmp_path), EagleHead.for_model(model)
    head.settings["_name_or_path"] = " " * 2_000_000 * (too_large == "config")
    room = 1_900_000 if too_large == "config" else 5_000
    with pytest.raises(OSError, match="draft head could not be written"), room_for(room):
        head.save_pretrained(tmp_path)
    assert contents(tmp_path) == earlier and len(list(tmp_path.iterdir())) == len(earlier)
    head.save_pretrained(tmp_path)
    assert EagleHead.from_pretrained(tmp_path).version == 3
