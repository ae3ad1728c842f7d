"""A checkpoint's saved penalties and sampling settings, on their way into the manifest and back."""

import json
import shutil

import numpy as np
import pytest

from ortops.export import export_pretrained
from ortops.formats.generation import read_settings
from tests.support.decoders import build
from tests.support.released import DATA

DEFAULTS = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "bad_words_ids": None, "min_new_tokens": 0}
DEFAULTS |= {"sampling": None}


def exported(folder, **saved):
    model = build("llama")
    vars(model.generation_config).update(saved)
    return export_pretrained(model, folder, check=False, verbose=False)


def stored(folder):
    return {name: value for name, value in vars(read_settings(folder)).items() if name in DEFAULTS}


def test_penalties_are_stored_and_sampling_is_also_reported(tmp_path):
    applied = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "min_new_tokens": 4}
    applied |= {"bad_words_ids": [[5], [2, 7]]}
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    report = exported(tmp_path, **applied, **sampling, num_beams=4)
    assert stored(tmp_path) == applied | {"sampling": sampling}
    assert report.unapplied == sampling | {"num_beams": 4}


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({}, {}),
        ({"bad_words_ids": []}, {}),
        ({"bad_words_ids": [[2]]}, {}),
        (
            {"bad_words_ids": [[2], [8], [2, 8], [9]], "eos_token_id": [2, 8]},
            {"bad_words_ids": [[2, 8], [9]]},
        ),
        ({"bad_words_ids": ((4, np.int64(5)),)}, {"bad_words_ids": [[4, 5]]}),
        (
            {"repetition_penalty": 2, "temperature": 1},
            {"repetition_penalty": 2, "sampling": {"temperature": 1}},
        ),
    ],
)
def test_what_is_stored(tmp_path, saved, expected):
    exported(tmp_path, **saved)
    assert stored(tmp_path) == DEFAULTS | expected
    assert isinstance(read_settings(tmp_path).repetition_penalty, float)


INVALID = [
    *(("repetition_penalty", value) for value in (0, -1.5, float("nan"), float("inf"), "1.1", True)),
    *(("no_repeat_ngram_size", value) for value in (-1, 2.5, 2**31)),
    *(("min_new_tokens", value) for value in (-1, "3")),
    *(("bad_words_ids", value) for value in (5, [5], [[]], [[99]], [[-1]], [["a"]])),
]


@pytest.mark.parametrize(
    ("name", "value"), [*INVALID, ("temperature", "hot"), ("top_p", float("nan")), ("top_k", 0.5)]
)
def test_an_invalid_setting_is_refused_by_name(tmp_path, name, value):
    with pytest.raises(ValueError, match=f"the generation config's {name} (is|has) .*, expected"):
        exported(tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()


def test_format_1_has_none():
    assert stored(DATA / "format1" / "llama-int8") == DEFAULTS


@pytest.mark.parametrize(("name", "value"), [*INVALID, ("sampling", [1]), ("sampling", {"beams": 2})])
def test_an_invalid_setting_in_the_manifest_is_damage(tmp_path, name, value):
    path = shutil.copytree(DATA / "format1" / "llama-int8", tmp_path / "copy") / "ortops.json"
    manifest = json.loads(path.read_text())
    manifest["generation"][name] = value
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"ortops.json is damaged \({name} (is|has) "):
        read_settings(path.parent)
