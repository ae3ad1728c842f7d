import itertools
import re

import pytest
import torch
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ortops.export import functional, reference
from tests.support.harness import each_backend, each_device, each_float, kernels_of, unaligned
from tests.support.rope_cases import assert_rope, rope_inputs
from tests.support.runners import OpRunner

F32, F16 = torch.float32, torch.float16
EVERYTHING = "tables q_weight k_weight q_bias k_bias"
# The optional inputs, their dtypes, and the options.
FORMS = {
    "copy": ("", {}, {}),
    "rotation": ("tables", {}, {}),
    "norm": ("q_weight k_weight", {}, {"eps": 0.1, "zero_centered": True}),
    "both": ("tables q_weight k_weight", {"table_dtype": F32}, {}),
    "q alone": ("tables q_weight q_bias", {}, {"norm": "layer", "interleaved": True}),
    "k alone": ("tables k_weight places", {"weight_dtype": F32}, {"interleaved": True}),
    "all": (f"{EVERYTHING} places", {"table_dtype": F32, "weight_dtype": F32}, {"norm": "layer"}),
}


def check(backend, inputs, **options):
    runner = OpRunner(backend, "qk_norm_rope", **options)
    (y,) = runner(inputs, to=runner.reference_device(inputs))
    assert_rope(inputs, y, runner.slack, **options)
    return y.cpu()


def token_counts(backend, heads, size):
    """Few, and on a GPU also enough for its threads to take several heads each."""
    return [(2, 5), *[(3, 2**19 // (heads * size) + 1)] * (backend in ("cuda", "eager-cuda"))]


@each_backend
@each_float
@pytest.mark.parametrize("form", FORMS)
def test_matches_float64(backend, dtype, form):
    names, dtypes, options = FORMS[form]
    # The head size, and the heads of q, of k and in all.
    for size, heads, kv_heads, total in [
        (8, 3, 1, 5),
        (64, 5, 3, 11),
        (72, 2, 0, 2),
        (80, 1, 6, 8),
        (256, 4, 4, 8),
    ]:
        for tokens in token_counts(backend, total, size):
            inputs = rope_inputs(tokens, total, size, dtype, names, **dtypes)
            y = check(backend, inputs, head_size=size, num_heads=heads, num_kv_heads=kv_heads, **options)
            rows = inputs["places"][inputs["places"] >= 0] if "places" in inputs else slice(None)
            v_start = (heads + kv_heads) * size
            assert torch.equal(y[rows, ..., v_start:], inputs["x"][rows, ..., v_start:])


@each_backend
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize("is_full", [False, True], ids=["by pair", "by column"])
@pytest.mark.parametrize("table_dtype", [F16, F32], ids=str)
def test_each_rotary_dim_and_shape_of_the_tables(backend, interleaved, is_full, table_dtype):
    options = {"head_size": 128, "num_heads": 3, "num_kv_heads": 2, "interleaved": interleaved}
    for index, rotated in enumerate([2, 8, 16, 20, 24, 48, 64, 96, 126, 128]):
        for batch, length in token_counts(backend, 7, 128):
            table = (*[(), (1,), (batch,)][index % 3], length, rotated if is_full else rotated // 2)
            names = "tables q_weight" + " places" * (index % 2)
            inputs = rope_inputs((batch, length), 7, 128, F16, names, table=table, table_dtype=table_dtype)
            check(backend, inputs, rotary_dim=rotated, **options)


@each_backend
@pytest.mark.parametrize("tokens", [(0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("places", ["", "places"])
def test_no_tokens(backend, tokens, places):
    inputs = rope_inputs(tokens, 3, 16, F16, f"tables q_weight {places}")
    check(backend, inputs, head_size=16, num_heads=1, num_kv_heads=1)


@each_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_infinity_stays_in_the_columns_that_are_not_rotated(backend, interleaved):
    inputs = rope_inputs((2, 3), 3, 64, F16, "tables", table=(3, 16))
    inputs["x"][..., 40], inputs["x"][..., 128] = torch.inf, -torch.inf
    check(backend, inputs, head_size=64, num_heads=1, num_kv_heads=1, rotary_dim=32, interleaved=interleaved)


@each_device
@pytest.mark.parametrize("name", ["x", "cos", "sin", "q_weight", "k_weight", "q_bias", "k_bias"])
def test_unaligned_views(device, name):
    inputs = {name: x.to(device) for name, x in rope_inputs((2, 3), 4, 32, F16, EVERYTHING).items()}
    options = {"head_size": 32, "num_heads": 2, "num_kv_heads": 1, "norm": "layer"}
    assert_rope(
        inputs, functional.qk_norm_rope(**inputs | {name: unaligned(inputs[name])}, **options), **options
    )


@each_device
def test_packed_tokens_get_their_padded_results(device):
    inputs = {name: x.to(device) for name, x in rope_inputs((3, 9), 3, 32, F16, "tables k_weight").items()}
    options = {"head_size": 32, "num_heads": 1, "num_kv_heads": 1}
    packing = functional.pack_tokens(torch.rand(3, 9, device=device) < 0.6)
    rows, count = functional.take_rows(inputs["x"], packing.sources), packing.row_count.item()
    y = functional.qk_norm_rope(**inputs | {"x": rows}, places=packing.places, **options)
    expected = functional.take_rows(functional.qk_norm_rope(**inputs, **options), packing.sources)
    assert torch.equal(y[:count], expected[:count])
    assert device == "cuda" or not y[count:].any()


@each_device
@pytest.mark.parametrize("size", [16, 24], ids=["packs", "scalar"])
def test_wrong_places(device, size):
    inputs = {name: x.to(device) for name, x in rope_inputs((1, 3), 1, size, F16, "tables places").items()}
    options = {"head_size": size, "num_heads": 1}

    def places(last):
        return {"places": torch.tensor([[2, 0, last]], dtype=torch.int32, device=device)}

    for wrong in (-2, 3, 2**31 - 1):
        if device == "cuda":
            assert_rope(
                inputs | places(-1), functional.qk_norm_rope(**inputs | places(wrong), **options), **options
            )
            continue
        with pytest.raises(ValueError, match=f"QKNormRoPE: places holds {wrong}, expected -1 to 2"):
            functional.qk_norm_rope(**inputs | places(wrong), **options)
    if device == "cpu":
        with pytest.raises(ValueError, match="QKNormRoPE: places holds 2 twice"):
            functional.qk_norm_rope(**inputs | places(2), **options)


@pytest.mark.gpu
def test_usual_heads_take_one_launch_of_the_fast_kernel():
    calls = [
        {name: x.cuda() for name, x in rope_inputs((2, 5), 3, size, F16, "tables q_weight").items()}
        | {"head_size": size, "num_heads": 2, "interleaved": interleaved}
        for size, interleaved in itertools.product([32, 64, 80, 128], [False, True])
    ]
    names = kernels_of(lambda: [functional.qk_norm_rope(**call) for call in calls])
    assert len(names) == len(calls) and all("rope_kernel" in name for name in names)


def test_the_reference_agrees_with_transformers():
    inputs = rope_inputs((2, 5), 7, 16, torch.float64, "tables q_weight k_weight", table=(2, 5, 16))
    q, k, v = inputs["x"].unflatten(2, (7, 16)).split([3, 2, 2], 2)
    q, k = (F.rms_norm(x, (16,), inputs[name], 1e-6) for x, name in ((q, "q_weight"), (k, "k_weight")))
    expected = torch.cat([*apply_rotary_pos_emb(q, k, inputs["cos"], inputs["sin"], unsqueeze_dim=2), v], 2)
    y = reference.qk_norm_rope(**inputs, head_size=16, num_heads=3, num_kv_heads=2)
    torch.testing.assert_close(y, expected.flatten(2))


def test_the_interleaved_reference_multiplies_complex_numbers():
    x, cos, sin = rope_inputs((2, 5), 3, 16, torch.float64, "tables").values()
    expected = torch.view_as_complex(x.view(2, 5, 3, 8, 2)) * torch.complex(cos, sin)[:, None]
    y = reference.qk_norm_rope(x, cos, sin, head_size=16, num_heads=3, interleaved=True)
    torch.testing.assert_close(y, torch.view_as_real(expected).flatten(2))


def tables(*shape):
    return dict.fromkeys(["cos", "sin"], torch.ones(shape))


WEIGHT, PLACES = torch.ones(16), torch.zeros(2, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"head_size": 12}, "the head size is 12, expected a multiple of 8 up to 256"),
        ({"head_size": 32}, "x has shape [2, 3, 48], expected a last axis of whole heads of size 32"),
        ({"num_kv_heads": 3}, "at least 1 + 3 of them"),
        ({"num_heads": 0}, "num_heads is 0, expected a positive number"),
        ({"num_kv_heads": -1}, "num_kv_heads is -1"),
        ({"rotary_dim": 7}, "rotary_dim is 7, expected an even number up to the head size, 16"),
        ({"rotary_dim": 18}, "rotary_dim is 18"),
        ({"cos": torch.ones(3, 8)}, "cos needs sin"),
        ({"sin": torch.ones(3, 8)}, "sin needs cos"),
        (
            tables(4, 8),
            "cos has shape [4, 8], expected [S, W], [1, S, W] or [B, S, W], where [B, S] is [2, 3]",
        ),
        (tables(3, 3, 8), "cos has shape [3, 3, 8]"),
        (tables(3, 4), "W is 8 or 16"),
        (tables(3, 8) | {"sin": torch.ones(3, 16)}, "sin has shape [3, 16], expected [3, 8]"),
        (tables(3, 8) | {"x": torch.ones(8, 48), "places": PLACES}, "where [B, S] is [2, 4]"),
        ({"places": PLACES}, "x has shape [2, 3, 48], expected [rows, heads * head size] with places"),
        ({"x": torch.ones(8, 48)}, "x has shape [8, 48], expected [batch, sequence, heads * head size]"),
        ({"k_weight": torch.ones(48)}, "k_weight has shape [48], expected [16]"),
        ({"q_weight": WEIGHT, "k_bias": WEIGHT, "norm": "layer"}, "k_bias needs k_weight"),
        ({"q_weight": WEIGHT, "q_bias": WEIGHT}, "q_bias needs the norm layer"),
        ({"norm": "l2"}, "norm is 'l2', expected rms or layer"),
        ({"eps": -1.0}, "eps is -1"),
    ],
)
def test_wrong_calls(given, message):
    with pytest.raises(ValueError, match=f"QKNormRoPE: .*{re.escape(message)}"):
        functional.qk_norm_rope(**{"x": torch.ones(2, 3, 48), "head_size": 16, "num_heads": 1} | given)


def test_the_weights_have_one_dtype():
    weights = {"q_weight": WEIGHT.half(), "k_weight": WEIGHT}
    with pytest.raises(
        TypeError, match=re.escape("k_weight has dtype float32, expected float16 (as q_weight)")
    ):
        functional.qk_norm_rope(torch.ones(1, 1, 16, dtype=F16), head_size=16, num_heads=1, **weights)
