"""Calibration's texts and samples, and the rounding of weights."""

import json
from dataclasses import replace

import pytest
import torch

from ortops.export import functional
from ortops.export.quantization import samples
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.rounding import Rounding, rounding_for_logits
from ortops.export.quantization.settings import Quantization
from ortops.export.quantization.texts import read_texts
from tests.support.decoders import build, byte_tokenizer
from tests.support.harness import each_q_dtype

TEXTS = ["Grüße aus Köln.", '    indented, with "quotes"', "一行\u2028still one line"]
SETTINGS = Quantization(torch.int8, 0.5, False, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n", " \n\n\t\n"])
@pytest.mark.parametrize("name", ["texts.txt", "texts.JSONL"])
def test_files_as_people_save_them(tmp_path, encoding, newline, name):
    records = [{"id": 1, "text": TEXTS[0]}, {"text": " "}, *TEXTS[1:]]
    lines = TEXTS if name.endswith("txt") else [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / name).write_bytes(newline.join([*lines, ""]).encode(encoding))
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("a.txt", None, FileNotFoundError, "a.txt cannot be read: No such file"),
        ("a.csv", b"a,b", ValueError, "a.csv is neither .txt nor .jsonl"),
        ("a.txt", b"\xef\xbb\xbf \r\n\r\n", ValueError, "a.txt has no text"),
        ("a.txt", "Köln, in ANSI".encode("cp1252"), ValueError, "a.txt is neither UTF-8 nor UTF-16"),
        ("a.txt", b"PK\x03\x04\x00\x00", ValueError, "a.txt has zero bytes"),
        ("a.jsonl", b'"fine"\n\n{"text": "cut', ValueError, "a.jsonl, line 3, is not JSON"),
        ("a.jsonl", b'{"body": "x"}', ValueError, r"line 1, has the fields \['body'\], expected a string"),
        ("a.jsonl", b'{"text": null}', ValueError, "line 1, has None, expected a string"),
        ("a.jsonl", b'"cut \\ud83d"', ValueError, "line 1, has .*ud83d', which is half of a character"),
    ],
)
def test_files_that_are_refused(tmp_path, name, content, error, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=message):
        read_texts(tmp_path / name)


@pytest.mark.parametrize(("count", "held_out"), [(2, [1]), (5, [4]), (11, [10, 5, 0])])
def test_a_fifth_is_held_out(count, held_out):
    split = samples.Samples.split(list(range(count)))
    assert split.held_out == held_out and sorted(split.calibration + held_out) == list(range(count))
    assert split.describe(2, "token") == "2 tokens that calibration did not see"
    assert samples.Samples.split([{}]).describe(1, "example") == "1 example that calibration saw too"


def test_a_long_file_is_sampled_from_end_to_end():
    model, tokenizer = build("llama", vocab_size=259), byte_tokenizer()
    split = samples.samples_for(model, tokenizer, [f"line {number:05}" for number in range(100_000)])
    texts = [tokenizer.decode(inputs["input_ids"][0]) for inputs in split.calibration + split.held_out]
    assert len(texts) == 20 and {len(text) for text in texts} == {model.config.max_position_embeddings}
    assert texts[0].startswith("line 00000\nline 00001") and any("line 9" in text for text in texts)


@pytest.mark.parametrize(("characters", "lengths"), [(900, [900]), (1100, [880, 220]), (4010, [1024, 1024])])
def test_a_short_text_is_divided_if_it_can_be(characters, lengths):
    model, tokenizer = build("llama", vocab_size=259, max_position_embeddings=2048), byte_tokenizer()
    saved = tokenizer.backend_tokenizer.to_str()
    split = samples.samples_for(model, tokenizer, ["x" * characters])
    parts = split.calibration + split.held_out * split.are_apart
    assert [inputs["input_ids"].shape[1] for inputs in parts] == lengths
    assert tokenizer.backend_tokenizer.to_str() == saved


@pytest.mark.parametrize(
    ("texts", "message"), [(["fine", "\udc80"], "text 2 has .* half of a character"), ([""], "has no text")]
)
def test_texts_that_are_refused(texts, message):
    with pytest.raises(ValueError, match=message):
        samples.load(texts)


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]},
        {"input_ids": [[5, 6, 7], [8, 9]], "attention_mask": [[1, 1, 1], [1, 1]], "text": ["abc", "de"]},
    ],
)
def test_padding_is_left_out_of_given_inputs(batch):
    (first,), (second,) = samples.samples_for(build("llama"), None, [batch])
    assert (first["input_ids"].tolist(), second["input_ids"].tolist()) == ([[5, 6, 7]], [[8, 9]])


def observed(x):
    seen = Activations("layer", x.shape[-1])
    for part in x.split(1000):
        seen.add(part)
    return seen


def error_of(rounding, x, weight):
    quantised = rounding.codes(weight)
    given = {"smoothing": rounding.smoothing, "scale": rounding.static_scale}
    y = functional.fused_quant_linear(
        x - rounding.shift,
        quantised,
        rounding.weight_scale(weight),
        rounding.shift_in_outputs(weight),
        **given,
    )
    return (y - x @ weight.T).norm() / (x @ weight.T).norm()


def test_ranges_cover_all_rows_and_the_sample_is_even():
    x = torch.arange(10_000.0)[:, None] * torch.tensor([1, -1])
    seen = observed(x)
    assert (seen.low.tolist(), seen.high.tolist(), seen.count) == ([0, -9999], [9999, 0], 10_000)
    assert torch.equal(seen.rows, x[::4].bfloat16())


@pytest.mark.parametrize("alpha", [0.0, 0.5, 0.8])
def test_the_factors_are_smoothquants(alpha):
    x, weight = torch.randn(500, 32) * (1 + torch.rand(32)), torch.randn(16, 32)
    expected = weight.abs().amax(0) ** (1 - alpha) / x.abs().amax(0) ** alpha
    rounding = Rounding(observed(x), weight.split(9), replace(SETTINGS, alpha=alpha, static_scales=True))
    torch.testing.assert_close(rounding.smoothing, expected)
    torch.testing.assert_close((x * expected * rounding.static_scale).abs().max(), torch.tensor(127.0))


def test_smoothing_tames_outlier_channels():
    x, weight = torch.randn(2000, 128), torch.randn(64, 128)
    x[:, ::50] *= 100
    weight[:, ::50] /= 100
    plain = functional.fused_quant_linear(x, *(t.squeeze(1) for t in functional.quantize(weight)))
    unsmoothed = (plain - x @ weight.T).norm() / (x @ weight.T).norm()
    assert (
        error_of(Rounding(observed(x[:1000]), [weight], SETTINGS), x[1000:], weight) < 0.012 < unsmoothed / 10
    )


def test_channels_that_calibration_never_saw_used_still_work():
    x, weight = torch.randn(2000, 64), torch.randn(32, 64)
    x[:1000, 3], x[:1000, 4], weight[:, 5], weight[6] = 0, 1e-9, 0, 0
    assert error_of(Rounding(observed(x[:1000]), [weight], SETTINGS), x[1000:], weight) < 0.03


@each_q_dtype
@pytest.mark.parametrize(
    ("rank", "rows", "most"), [(8, 2000, 0.4), (256, 2000, 1.02), (0, 2000, 1.05), (0, 16, 1.1)]
)
def test_rounding_makes_up_for_errors_where_inputs_are_correlated(q_dtype, rank, rows, most):
    """Against rounding to nearest, on other rows. Without correlation it must do no harm."""
    x = torch.randn(4000, rank) @ torch.randn(rank, 256) + 0.1 * torch.randn(4000, 256)
    weight = torch.randn(64, 256)
    rounding = Rounding(observed(x[:rows]), [weight], replace(SETTINGS, dtype=q_dtype))
    scaled = weight / rounding.smoothing / rounding.weight_scale(weight)[:, None]
    nearest, ours = (
        (x[2000:] * rounding.smoothing @ (quantised.float() - scaled).T).norm()
        for quantised in (functional.quantize(scaled, scale=1.0, dtype=q_dtype), rounding.codes(weight))
    )
    assert ours < most * nearest


def test_centring_takes_a_large_mean_out_of_the_error():
    x, weight = torch.randn(2000, 64) + 20 * torch.randn(64), torch.randn(32, 64)
    settings = replace(SETTINGS, dtype=torch.float8_e4m3fn)
    plain, centred = (
        error_of(Rounding(observed(x), [weight], settings, centre), x, weight) for centre in (False, True)
    )
    assert centred < plain / 10


@pytest.mark.parametrize(
    ("every", "given", "alpha"),
    [(500, {}, 0.25), (1, {}, 0.5), (500, {"alpha": 0.5}, 0.5), (500, {"static_scales": True}, 0.5)],
)
def test_logits_take_the_alpha_that_suits_them_unless_one_is_set(every, given, alpha):
    """Outliers in a few tokens are cheaper left to those tokens' scales than moved into the weight."""
    x, weight = torch.randn(1000, 64), torch.randn(300, 64) / 4
    x[1::every, :2] *= 100
    weight[:, :2] = 1
    settings = replace(SETTINGS, **{"dtype": torch.float8_e4m3fn, "alpha": None} | given)
    rounding = rounding_for_logits(observed(x), weight, settings, centre=False)
    expected = Rounding(observed(x), [weight], replace(SETTINGS, alpha=alpha))
    assert rounding.dtype == torch.int8 and torch.equal(rounding.smoothing, expected.smoothing)
