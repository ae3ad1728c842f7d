"""Whisper's windows and timestamps against transformers, on a small random model whose window has 0.4 s."""

import asyncio
import copy
import json
import shutil
import string
import time
import tracemalloc
import wave

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

from ortops import Generator
from ortops.cli import main
from ortops.engine.encoder_session import EncoderSession
from ortops.export import export_pretrained
from ortops.frontend import recordings
from ortops.frontend.recordings import RecordingReader, Spool
from ortops.frontend.windows import split_window
from ortops.runtime.environment import CPU
from tests.support.decoders import build
from tests.support.harness import PROVIDERS, each_device
from tests.support.released import FOLDER

LETTERS = [*string.ascii_letters]
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech"]
EOS, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, ZERO = range(52, 62)
FRAMES, POSITIONS = 40, 24
SAVED = {
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "suppress_tokens": [*range(START, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [EOS],
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 4,
    "max_length": POSITIONS,
    "_from_model_config": False,
}


def letter_tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(LETTERS)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens([f"<|{name}|>" for name in (*SPECIAL, "notimestamps")])
    core.add_tokens([f"<|{index / 50:.2f}|>" for index in range(FRAMES // 2 + 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core)


def text_of(tokens):
    return "".join(LETTERS[token] for token in tokens if token < EOS)


@pytest.fixture(scope="module")
def model():
    """Its weights are scaled until its tokens depend on the audio, and its windows end in every way."""
    ids = dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), EOS) | {
        "decoder_start_token_id": START
    }
    sizes = {"vocab_size": ZERO + FRAMES // 2 + 1, "max_target_positions": POSITIONS, "decoder_layers": 1}
    model = build("whisper", **ids, **sizes, encoder_layers=1, tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        if "encoder_attn." in name or "conv" in name:
            parameter *= 3
    model.proj_out.weight *= 4
    model.proj_out.weight[EOS] *= 1.5
    vars(model.generation_config).update(SAVED)
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    export_pretrained(model, folder, tokenizer=letter_tokenizer(), check=False, verbose=False)
    return folder


@pytest.fixture(scope="module")
def generator(folder):
    return Generator(folder, [CPU])


def looking_ahead(folder, device, **limits):
    """As on a GPU, a step starts before the host has seen the tokens of the one before."""
    generator = Generator(folder, [PROVIDERS[device]], **limits)
    generator._engine.core.looks_ahead = True
    return generator


def features_of(*lengths):
    return [torch.randn(8, length) for length in lengths]


def eager_segments(model, features, **options):
    result = model.generate(features[None], return_timestamps=True, return_segments=True, **options)
    return [
        (round(float(each["start"]), 2), round(float(each["end"]), 2), each["tokens"].tolist())
        for each in result["segments"][0]
    ]


def plain(segments):
    assert [segment.text for segment in segments] == [text_of(segment.tokens) for segment in segments]
    return [(start, end, tokens) for start, end, _, tokens in segments]


def tokens_in(segments):
    return [token for *_, tokens in segments for token in tokens]


@pytest.fixture(scope="module")
def batch(model):
    """Features, and transformers' segments of each."""
    features = features_of(260, 40, 41, 153, 40, 120)
    return features, [eager_segments(model, each) for each in features]


@each_device
def test_a_mixed_batch_gives_transformers_segments(folder, batch, device):
    features, expected = batch
    assert len({token for segments in expected for token in tokens_in(segments)}) > 20
    for limits in ({}, {"max_batch": 2, "chunk_tokens": 3, "reuse_prefixes": False}):
        generator = looking_ahead(folder, device, **limits)
        assert list(map(plain, generator.generate(features, return_timestamps=True))) == expected


def test_stock_onnx_runtime_gives_them_too(folder, batch):
    found = Generator(folder, [CPU], kernels=False).generate(batch[0][-2:], return_timestamps=True)
    assert list(map(plain, found)) == batch[1][-2:]


def one_window(model, features):
    """Without timestamps. The prompt has the start, the language and <|notimestamps|>."""
    return model.generate(features[None], force_unique_generate_call=True)[0, 3:].tolist()


def test_without_the_option_only_long_recordings_have_timestamps(model, generator, batch):
    (long, short, *_), expected = batch
    assert generator.generate([long, short]) == [
        text_of(tokens_in(expected[0])),
        letter_tokenizer().decode(one_window(model, short), skip_special_tokens=True),
    ]


@each_device
@pytest.mark.parametrize(
    "options",
    [
        {"condition_on_prev_tokens": True},
        {"language": "de", "task": "translate", "repetition_penalty": 1.5, "no_repeat_ngram_size": 3},
        {"no_speech_threshold": 1e-4, "logprob_threshold": -0.55},
    ],
)
def test_options_are_transformers(model, folder, batch, device, options):
    features = [batch[0][0], batch[0][1], batch[0][-1]]
    expected = [eager_segments(model, each, temperature=0.0, **options) for each in features]
    found = looking_ahead(folder, device).generate(features, return_timestamps=True, **options)
    assert list(map(plain, found)) == expected
    assert expected[0] and expected[0] != batch[1][0]


@pytest.mark.parametrize("threshold", [{"logprob_threshold": -0.55}, {"compression_ratio_threshold": 0.5}])
def test_failed_windows_are_decoded_again(model, generator, batch, threshold, monkeypatch):
    """With top_k=1 a draw is greedy, so a fallback shows only in that the next window has no context."""
    features, options = batch[0][0], threshold | {"condition_on_prev_tokens": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch, "multinomial", lambda weights, num_samples: weights.argmax(-1, keepdim=True))
        expected = eager_segments(model, features, temperature=(0.0, 0.3, 0.9), top_k=0, **options)
    options |= {"fallback_temperatures": [0.3, 0.9], "return_timestamps": True}
    assert plain(*generator.generate([features], top_k=1, **options)) == expected
    assert expected not in (batch[1][0], eager_segments(model, features, condition_on_prev_tokens=True))
    drawn = [generator.generate([features], seed=seed, **options) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


def test_silence_has_one_piece(generator, batch):
    for features in batch[0][:2]:
        assert list(generator.stream([features], no_speech_threshold=0)) == [(0, EOS, "", "eos")]
    assert generator.generate(batch[0][:2], no_speech_threshold=0, return_timestamps=True) == [[], []]


def test_saved_settings_are_the_defaults(model, batch, tmp_path):
    saved, features = copy.deepcopy(model), batch[0][:2]
    vars(saved.generation_config).update(
        return_timestamps=True,
        max_initial_timestamp_index=None,
        condition_on_prev_tokens=True,
        prev_sot_token_id=TRANSLATE,
        no_speech_threshold=1e-4,
        logprob_threshold=-0.55,
        compression_ratio_threshold=0.1,
    )
    export_pretrained(saved, tmp_path, check=False, verbose=False)
    generator = Generator(tmp_path, [CPU])
    expected = [eager_segments(saved, each, temperature=0.0, logprob_threshold=-0.55) for each in features]
    assert generator.generate(features) == [[*tokens_in(segments), EOS] for segments in expected]
    (ids,) = generator.generate(features[1:], return_timestamps=False, no_speech_threshold=1)
    assert ids[:-1] == [token for token in one_window(model, features[1]) if token != EOS]


def test_the_language_is_detected_once_and_each_window_is_encoded_once(folder, batch, monkeypatch):
    starts, run = [], EncoderSession.run
    generator = Generator(folder, [CPU], reuse_prefixes=False)

    def noting(*arguments):
        starts.extend(request.tokens.tolist() for request in generator._engine.core.scheduler.running)
        run(*arguments)

    monkeypatch.setattr(EncoderSession, "run", noting)
    generator.generate(batch[0][:1])
    assert starts[0] == [START] and starts[1][1] in (ENGLISH, GERMAN)
    assert starts[1:] == [starts[1]] * (generator.statistics.prompt_tokens // (FRAMES // 2) - 1)


def test_decoder_prompts_start_each_window(generator, batch):
    start = [START, GERMAN, TRANSLATE, NO_TIMESTAMPS]
    expected = generator.generate(batch[0][:1], language="de", task="translate")
    assert generator.generate(batch[0][:1], decoder_prompts=[start]) == expected


@each_device
def test_streams_have_the_kept_tokens_and_their_scores(model, folder, batch, device):
    generator, features, expected = Generator(folder, [PROVIDERS[device]]), batch[0][0], batch[1][0]

    async def read():
        return [piece async for piece in generator.astream([features], return_timestamps=True, logprobs=1)]

    pieces = asyncio.run(read())
    assert [piece.token for piece in pieces] == [*tokens_in(expected), EOS]
    assert [bool(piece.end) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert plain([segment for piece in pieces for segment in piece.segments]) == expected
    assert generator.statistics.decoded_tokens == len(pieces) - 1

    first, window = expected[0][2], features[None, :, :FRAMES]
    ids = torch.tensor([[START, int(model.detect_language(window)), *first]])
    logprobs = model(window, decoder_input_ids=ids).logits[0, 1:].log_softmax(1)[range(len(first)), first]
    scored = list(generator.stream([features], logprobs=0))
    for found in (pieces, scored):
        np.testing.assert_allclose([piece.logprob for piece in found[: len(first)]], logprobs, atol=2e-3)


def test_max_new_tokens_counts_the_whole_transcript(generator, batch, caplog):
    features, tokens = batch[0][:1], tokens_in(batch[1][0])
    pieces = list(generator.stream(features, POSITIONS + 9, return_timestamps=True))
    assert [piece.token for piece in pieces] == tokens[: POSITIONS + 9] and pieces[-1].end == "length"
    assert tokens_in(segment for piece in pieces for segment in piece.segments) == tokens[: POSITIONS + 9]
    assert "the transcript of prompt 1 reaches max_new_tokens by" in caplog.text
    assert generator.generate(features, 0, return_timestamps=True) == [[]]


def test_a_stop_string_may_span_segments_and_windows(generator, batch):
    features, texts = batch[0][:1], [text_of(tokens) for *_, tokens in batch[1][0]]
    whole, middle = "".join(texts), len("".join(texts[: len(texts) // 2]))
    stop = whole[middle - 2 : middle + POSITIONS]
    assert generator.generate(features, stop=stop) == [whole[: whole.index(stop)]]
    (segments,) = generator.generate(features, stop=stop, return_timestamps=True)
    assert "".join(segment.text for segment in segments) == whole[: whole.index(stop)]
    assert plain(*generator.generate(features, stop=stop + "!", return_timestamps=True)) == batch[1][0]


@pytest.mark.parametrize(("max_length", "end"), [(None, "length"), (6, "cache")])
def test_a_window_without_an_end_is_reported(folder, batch, caplog, max_length, end):
    generator = Generator(folder, [CPU], max_length=max_length)
    pieces = list(generator.stream(batch[0][-1:], logit_bias={0: 99}, condition_on_prev_tokens=True))
    assert pieces[-1].end == end
    assert caplog.text.count("words may be missing from prompt 1 between") == 3
    assert "between 0.80 s and 1.20 s" in caplog.text


def test_the_shortest_segments_still_move_the_window(generator):
    bias = {ZERO: 300, ZERO + 1: 200, EOS: 100, 0: 150} | dict.fromkeys(range(ZERO + 2, ZERO + 21), -np.inf)
    options = {"logit_bias": bias, "return_timestamps": True}
    (segments,) = generator.generate(features_of(44), **options)
    assert [segment[:3] for segment in segments] == [(n / 50, (n + 1) / 50, "a") for n in range(22)]


@pytest.mark.parametrize(
    ("tokens", "spans", "following"),
    [
        ([], [], 137),
        ([50], [(100, 136, [50])], 137),
        ([52, 1, 55], [(100, 110, [52, 1, 55])], 137),
        ([52, 1, 55, 56, 2], [(104, 110, [52, 1, 55, 56])], 110),
        ([52, 1, 55, 56, 2, 58], [(104, 110, [52, 1, 55]), (112, 116, [56, 2, 58])], 137),
        ([52, 1, 55, 56, 2, 58, 58], [(104, 110, [52, 1, 55]), (112, 116, [56, 2, 58, 58])], 116),
    ],
)
def test_each_way_to_end_a_window(tokens, spans, following):
    assert split_window(tokens, 50, 100, 37) == (spans, following)


@each_device
def test_closing_a_stream_ends_its_later_windows(folder, device):
    generator = looking_ahead(folder, device)
    stream = generator.stream(np.random.default_rng(0).standard_normal(16000 * 300))
    for _ in range(3 * POSITIONS):
        next(stream)
    statistics = generator.statistics
    stream.close()
    generator.generate(features_of(FRAMES), 1)  # after which the engine has read the cancellation
    core, deadline = generator._engine.core, time.monotonic() + 10
    while not core.is_idle:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert statistics.prompt_tokens < 300 * 50 and core.scheduler.tables.source_pool.held == 0


@pytest.mark.parametrize("count", [6401, 6560, 2**16 + 1, 3 * 2**16 + 199, 200_000])
def test_long_features_are_transformers(folder, count):
    samples = np.random.default_rng(0).standard_normal(count) * np.geomspace(1e-6, 1, count)
    extractor = hf.WhisperFeatureExtractor(feature_size=8)
    (expected,) = extractor(samples, sampling_rate=16000, truncation=False, padding="longest").input_features
    reader, spool = RecordingReader(folder, (8, FRAMES)), Spool()
    reader.read(np.ones(7000), "another", spool, np.inf)
    recording = reader.read(samples, "it", spool, np.inf)
    found = np.concatenate([recording.window(first) for first in range(0, recording.frames, FRAMES)], 1)
    assert recording.frames == expected.shape[1]
    np.testing.assert_allclose(found, np.pad(expected, [(0, 0), (0, -recording.frames % FRAMES)]), atol=1e-4)


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((9000 * samples).astype("<i2").tobytes())
    return path


def chirp(seconds):
    times = np.arange(round(16000 * seconds)) / 16000
    return np.sin(2000 * times**2) * np.sin(9 * times)


def test_memory_does_not_grow_with_a_files_length(folder, tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.setattr(recordings, "_MOST_BYTES_IN_MEMORY", 2**12)
    reader, peaks = RecordingReader(folder, (8, FRAMES)), []
    for seconds in (5, 5, 120):
        file, spool = write_wav(tmp_path / "a.wav", chirp(seconds)), Spool()
        tracemalloc.start()
        recording = reader.read(file, "it", spool, np.inf)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert recording.frames == 12000 and recording.window(11999)[:, 0].all()
    assert peaks[2] < peaks[1] + 12000 * 8 * 4 // 2


def test_the_command_gives_whole_transcripts_and_segments(folder, generator, tmp_path, capsys):
    pytest.importorskip("av")
    files = [write_wav(tmp_path / f"{seconds}.wav", chirp(seconds)) for seconds in (1.5, 0.3)]
    command = ["generate", str(folder), "--device", "cpu"]
    assert main([*command, *map(str, files)]) == 0
    assert capsys.readouterr().out.splitlines() == generator.generate(files)

    options = {"condition_on_prev_tokens": True, "logprob_threshold": -0.55, "fallback_temperatures": [0, 0]}
    expected = generator.generate(files, return_timestamps=True, **options)
    command += ["--timestamps", "--condition-on-prev-tokens", "--logprob-threshold", "-0.55"]
    command += ["--fallback-temperatures", "0,0"]
    assert main([*command, *map(str, files)]) == 0
    assert capsys.readouterr().out == "\n".join(
        "".join(f"[00:00:{start:06.3f} --> 00:00:{end:06.3f}] {text}\n" for start, end, text, _ in segments)
        for segments in expected
    )
    (tmp_path / "in.jsonl").write_text('"1.5.wav"\n"0.3.wav"\n{"prompt": "0.3.wav", "max_new_tokens": 0}')
    assert main([*command, "--input", str(tmp_path / "in.jsonl")]) == 0
    assert [json.loads(line)["segments"] for line in capsys.readouterr().out.splitlines()] == [
        [{"start": start, "end": end, "text": text} for start, end, text, _ in segments]
        for segments in (*expected, [])
    ]


def test_folders_of_earlier_releases_gain_long_recordings(model, folder, batch, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    manifest = json.loads((old / "ortops.json").read_text())
    manifest["generation"] = {
        name: value
        for name, value in manifest["generation"].items()
        if not any(part in name for part in ("threshold", "prev", "initial", "return_timestamps"))
    }
    (old / "ortops.json").write_text(json.dumps(manifest))
    original = copy.deepcopy(model)
    original.generation_config.max_initial_timestamp_index = 50
    found = Generator(old, [CPU]).generate(
        batch[0][-1:], return_timestamps=True, condition_on_prev_tokens=True
    )
    assert plain(*found) == eager_segments(original, batch[0][-1], condition_on_prev_tokens=True)

    (segments,) = Generator(FOLDER / "whisper", [CPU]).generate(features_of(100), return_timestamps=True)
    assert all(segment.tokens[0] > 95 for segment in segments) and segments[-1].end > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"return_timestamps": "word"},
            "return_timestamps is 'word', expected True or False: timestamps are for",
        ),
        ({"no_speech_threshold": 60}, "no_speech_threshold is 60, expected a probability"),
        ({"logprob_threshold": -1}, "logprob_threshold has no effect without"),
        ({"compression_ratio_threshold": 2}, "compression_ratio_threshold has no effect without"),
        ({"fallback_temperatures": [0.2]}, "fallback_temperatures needs logprob_threshold or"),
        ({"fallback_temperatures": 0.2}, "fallback_temperatures is 0.2, expected a list"),
        ({"fallback_temperatures": [-1]}, "an entry of fallback_temperatures is -1"),
        ({"condition_on_prev_tokens": True, "decoder_prompts": [[START]]}, "both set a window's start"),
    ],
)
def test_wrong_options(generator, options, message):
    with pytest.raises(ValueError, match=message):
        generator.stream(features_of(99), **options)


def test_what_has_no_windows_refuses_them(generator):
    with pytest.raises(ValueError, match="prompt 2 is longer than the model's window, and logits"):
        generator.logits(features_of(40, 41))
    with pytest.raises(ValueError, match="return_timestamps needs a speech model"):
        Generator(FOLDER.parent / "format2" / "t5", [CPU]).generate([[5]], return_timestamps=True)
