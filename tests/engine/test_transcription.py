"""Whisper's audio, its limit and its saved settings, on a small random model."""

import copy
import dataclasses
import io
import json
import shutil
import struct
import sys

import numpy as np
import pytest
import torch
import transformers as hf

from ortops import Generator
from ortops.cli import main
from ortops.export import export_pretrained
from ortops.export.built.exporter import adapter_for
from ortops.export.built.settings import settings_of
from ortops.frontend.audio import file_blocks
from ortops.runtime.environment import CPU
from tests.support import hub
from tests.support.decoders import build, byte_tokenizer

SECONDS = 0.4  # that the model takes
TOKENIZER = byte_tokenizer()
ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(254, 259)
MULTILINGUAL = {
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
}


def saved_with(model, **settings):
    model = copy.deepcopy(model)
    vars(model.generation_config).update(
        settings, no_timestamps_token_id=NO_TIMESTAMPS, _from_model_config=False
    )
    return model


@pytest.fixture(scope="module")
def model():
    suppressed = [2, *range(ENGLISH, 259)]
    return build("whisper", vocab_size=259, max_target_positions=300, suppress_tokens=suppressed)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    saved = saved_with(model, **MULTILINGUAL, language="german", task="translate")
    export_pretrained(saved, folder, tokenizer=TOKENIZER, check=False, verbose=False)
    return folder


def tones(rate, seconds=SECONDS):
    """[samples, 2]."""
    time = np.arange(round(rate * seconds))[:, None] / rate
    return [0.5, 0.2] * np.sin(2 * np.pi * time * [440, 1700])


def write_wav(path, samples, rate, bits, extensible=False):
    if bits == "float":
        code, width, data = 3, 4, samples.astype("<f4").tobytes()
    else:
        integers = np.round(samples * 2 ** (bits - 1)).astype("<i4")
        code, width, data = 1, bits // 8, integers.reshape(-1, 1).view("u1")[:, : bits // 8].tobytes()
    frame = samples.shape[1] * width
    form = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else code, samples.shape[1], rate, rate * frame, frame, 8 * width
    )
    if extensible:
        form += struct.pack("<HHII", 22, 8 * width, 0, code) + bytes.fromhex("00001000800000aa00389b71")
    title = b"INFOINAM\4\0\0\0\xe9t\xe9\0"  # in Latin-1, as Windows writes it
    chunks = {b"fmt ": form, b"LIST": title, b"data": data}
    body = b"WAVE" + b"".join(name + struct.pack("<I", len(chunk)) + chunk for name, chunk in chunks.items())
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return path


def write_flac(av, path, samples, rate):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("flac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(
            np.round(samples * 2**15).astype("i2").reshape(1, -1), "s16", "stereo"
        )
        frame.rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_files_of_any_format_give_their_sound(tmp_path, rate):
    av, samples = pytest.importorskip("av"), tones(rate)
    files = [write_flac(av, tmp_path / "a.flac", samples, rate)]
    for bits in (16, 24, 32, "float"):
        for extensible in (False, True):
            files.append(write_wav(tmp_path / f"é:{bits}{extensible}.WAV", samples, rate, bits, extensible))
    files.append(write_wav(tmp_path / "mono", samples.mean(1, keepdims=True), rate, 16))
    files.append(write_wav(tmp_path / "six.mp3", np.tile(samples, 3), rate, 24, True))
    expected = tones(16000).mean(1)
    for file in files:
        found = np.concatenate(list(file_blocks(io.BytesIO(file.read_bytes()), "it")))
        assert len(found) == len(expected)
        np.testing.assert_allclose(found[64:-64], expected[64:-64], atol=2e-4, err_msg=file.name)


def test_a_file_may_change_its_rate_and_its_channels(tmp_path):
    av, parts = pytest.importorskip("av"), []
    for rate, layout in ((44100, "stereo"), (16000, "mono")):
        with av.open(part := io.BytesIO(), "w", "adts") as file:
            stream = file.add_stream("aac", rate, layout=layout)
            frame = av.AudioFrame.from_ndarray(tones(rate, 2)[:, :1].T.astype("f4"), "flt", "mono")
            frame.rate = rate
            file.mux([*stream.encode(frame), *stream.encode(None)])
        parts.append(part.getvalue())
    (tmp_path / "a.aac").write_bytes(b"".join(parts))
    assert 4 <= sum(map(len, file_blocks(io.BytesIO((tmp_path / "a.aac").read_bytes()), "it"))) / 16000 < 4.2


def test_a_file_that_breaks_off_midway_is_refused_with_the_place():
    av = pytest.importorskip("av")
    with av.open(part := io.BytesIO(), "w", "mp3") as file:
        stream = file.add_stream("mp3", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(16000, 2)[:, :1].T.astype("f4"), "flt", "mono")
        frame.rate = 16000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    with pytest.raises(ValueError, match=r"it cannot be read past 2\.\d s .* several files in one"):
        list(file_blocks(io.BytesIO(part.getvalue() * 2), "it"))


def test_wrong_files(folder, tmp_path, monkeypatch):
    pytest.importorskip("av")
    generator = Generator(folder, [CPU])
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "good.wav", tones(16000), 16000, 16)
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile good.wav\n")
    (tmp_path / "empty.wav").touch()
    for prompt, error, message in [
        (
            write_wav(tmp_path / "long.wav", tones(44100, 0.41), 44100, 16),
            ValueError,
            "long.wav is longer than",
        ),
        (write_wav(tmp_path / "none.wav", tones(16000, 0), 16000, 16), ValueError, "prompt 1 is empty"),
        ("empty.wav", ValueError, "nor other audio that FFmpeg reads"),
        ("list.txt", ValueError, "nor other audio that FFmpeg reads"),  # it may open no other file
        (folder / "config.json", ValueError, "nor other audio that FFmpeg reads"),
        (f"file://{tmp_path}/good.wav", FileNotFoundError, "a local audio file"),
        ("word " * 9999, FileNotFoundError, "a local audio file"),
    ]:
        with pytest.raises(error, match=message):
            generator.generate(prompt)


def test_only_files_need_pyav(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    generator = Generator(folder, [CPU])
    assert generator.generate(tones(16000), 3)
    with pytest.raises(RuntimeError, match=r"need PyAV: install ortops with its \[text\] extra"):
        generator.generate(write_wav(tmp_path / "a.wav", tones(16000), 16000, 16))


def test_a_lone_array_is_one_prompt(folder):
    generator, stereo, features = Generator(folder, [CPU]), tones(16000), torch.randn(8, 40)
    mono = stereo.mean(1)
    (expected,) = generator.logits([mono])
    for prompts in (
        stereo,
        torch.tensor(stereo),
        stereo.tolist(),
        mono,
        mono.tolist(),
        mono[:, None],
        [stereo.T],
    ):
        np.testing.assert_allclose(generator.logits(prompts), [expected], atol=1e-4)
    assert generator.generate(stereo, 5) == generator.generate([mono], 5)[0]
    assert generator.generate(features, 5) == generator.generate(features[None], 5)[0]
    assert generator.generate(stereo.T, 5) == generator.generate([stereo[:, 0], stereo[:, 1]], 5)
    for prompts, message in [
        (features[:, :30], r"float32 \[8, 30\], expected floats"),
        (np.zeros((6401, 2)), "prompt 1 is longer than the model's window.* the model has no timestamps"),
        ([np.zeros(0), mono], "prompt 1 is empty"),
        (np.full(99, np.nan), "NaN or infinite"),
        (np.zeros(99, np.int16), "int16"),
        (np.full(99, -9000.0), "a sample of size 9000, expected -1 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            generator.generate(prompts)


def transcript(model, features, **options):
    return TOKENIZER.decode(model.generate(features[None], **options)[0], skip_special_tokens=True)


def test_a_transcript_runs_to_the_models_limit_with_its_saved_settings(model, folder, caplog):
    generator, features = Generator(folder, [CPU]), torch.randn(8, 40)
    saved = saved_with(model, **MULTILINGUAL, language="german", task="translate")
    pieces = list(generator.stream(features))
    assert (len(pieces), pieces[-1].end) == (296, "length")
    assert "ends early" not in caplog.text
    assert generator.generate(features) == transcript(saved, features, max_length=300)


def test_the_command_transcribes_to_the_models_limit(folder, tmp_path, capsys):
    pytest.importorskip("av")
    file = write_wav(tmp_path / "a.wav", tones(44100), 44100, 24)
    assert main(["generate", str(folder), str(file), "--device", "cpu", "--language", "English"]) == 0
    out, err = capsys.readouterr()
    assert out == Generator(folder, [CPU]).generate(file, language="en") + "\n"
    assert "decoded 295 " in err


def with_settings(folder, target, settings):
    shutil.copytree(folder, target)
    manifest = json.loads((target / "ortops.json").read_text())
    (target / "ortops.json").write_text(json.dumps(manifest | {"generation": settings}))
    return Generator(target, [CPU])


def settings_for(model):
    return dataclasses.asdict(settings_of(model, adapter_for(type(model))(model), 1))


@pytest.mark.parametrize(
    "saved",
    [
        MULTILINGUAL,
        MULTILINGUAL | {"language": "german", "task": "translate"},
        MULTILINGUAL | {"language": "<|en|>", "forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]]},
        MULTILINGUAL | {"task": "translate", "return_timestamps": False},
        MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]},
        MULTILINGUAL | {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, NO_TIMESTAMPS]]},
        {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]]},
        {"forced_decoder_ids": [[1, NO_TIMESTAMPS]], "is_multilingual": False},
    ],
)
def test_saved_settings_apply_and_arguments_override_them(model, folder, tmp_path, saved):
    model, features = saved_with(model, **saved), torch.randn(8, 40)
    generator = with_settings(folder, tmp_path / "copy", settings_for(model))
    overrides = [{"language": "English"}, {"task": "transcribe"}, {"language": "de", "task": "translate"}]
    for options in [{}, *overrides * ("lang_to_id" in saved)]:
        expected = model.generate(features[None], max_new_tokens=12, return_dict_in_generate=True, **options)
        ids = expected.sequences[0].tolist()
        assert [piece.token for piece in generator.stream(features, 12, **options)] == ids[-12:]
        assert options or len(generator.logits(features)[0]) == len(ids) - 12


def test_a_folder_without_saved_settings_detects_and_transcribes(model, folder, tmp_path):
    model, features = saved_with(model, **MULTILINGUAL), torch.randn(8, 40)
    later = ("language", "task", "language_codes", "forced_tokens")
    settings = {name: value for name, value in settings_for(model).items() if name not in later}
    found = with_settings(folder, tmp_path / "copy", settings).generate(features, 12)
    assert found == transcript(model, features, max_new_tokens=12, task="transcribe")


def test_english_is_no_setting_for_a_model_of_english_alone(model):
    saved = saved_with(model, language="english", task="transcribe")
    assert settings_for(saved) == settings_for(saved_with(model))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"return_timestamps": True}, "return_timestamps is set, and needs an eos_token_id, and timestamps"),
        ({"return_timestamps": "word"}, "return_timestamps is 'word', expected true or false"),
        ({"no_speech_threshold": 6}, "no_speech_threshold is 6, expected a probability"),
        ({"max_initial_timestamp_index": -1}, "max_initial_timestamp_index is -1"),
        ({"temperature": (0.0, 0.2)}, r"temperature is \[0.0, 0.2\]"),
        ({"force_unique_generate_call": True}, "sets force_unique_generate_call=True"),
        (MULTILINGUAL | {"language": "french"}, "config's language is 'french', and the model has en, de"),
        ({"task": "translate"}, "config's task is 'translate'"),
        ({"forced_decoder_ids": [[1, 5], [3, 6]]}, "forced_decoder_ids is"),
    ],
)
def test_settings_that_cannot_apply_are_refused(model, tmp_path, saved, message):
    with pytest.raises(ValueError, match=message):
        export_pretrained(saved_with(model, **saved), tmp_path, verbose=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "saved"),
    [("openai/whisper-tiny", {"language": "german", "task": "translate"}), ("openai/whisper-tiny.en", {})],
)
def test_real_checkpoints_give_transformers_transcript(tmp_path, name, saved):
    with hub.downloading(name):
        model = hf.WhisperForConditionalGeneration.from_pretrained(name)
        processor = hf.WhisperProcessor.from_pretrained(name)
    vars(model.generation_config).update(saved)
    model.save_pretrained(tmp_path / "source")
    processor.save_pretrained(tmp_path / "source")
    export_pretrained(tmp_path / "source", tmp_path / "out", check=False, verbose=False)
    seconds = np.arange(48000) / 16000
    samples = np.sin(2000 * seconds**2) * np.sin(9 * seconds) / 4
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    expected = processor.decode(model.generate(features, max_new_tokens=10)[0], skip_special_tokens=True)
    assert expected
    assert Generator(tmp_path / "out", [CPU]).generate(samples, 10) == expected
