"""Examples of the ops that work row by row, and of the GEMMs."""

import functools

import numpy as np

from tests.support.nodes.draw import EIGHT_BITS
from tests.support.nodes.node import GROUP, Node, run_raw

ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "swiglu", "geglu", "geglu_tanh"]


def _rows_and_cols(d):
    """Many rows fill the GPU, and so change a row's layout."""
    cols = d.size(
        8, 13, 64, 100, 256, 515, 768, 1024, 3001, 4096, 6144, 8200, 12001, 16384, 16391, 40000, 40001
    )
    return d.size(3, 6, 1, 33, 1_200_000 // max(cols, 256), 1_200_000 // max(cols, 256)), cols


def _norm(d, layer):
    rows, cols = (d.size(3, 6, 30), d.size(8, 16, 512)) if d.flip(0.15) else _rows_and_cols(d)
    weight_dtype = d.pick(d.dtype, np.float32)
    return {
        "x": d.floats(rows, cols),
        "weight": d.floats(cols, dtype=weight_dtype),
        "bias": d.maybe(d.floats(cols, dtype=weight_dtype)) if layer else None,
        "residual": d.maybe(d.floats(rows, cols)),
        "row_count": d.row_count(rows),
        "eps": 1e-5,
        "zero_centered": d.flip(),
    }


def _rms_norm(d):
    given = _norm(d, layer=False)
    return given | {"addend": d.maybe(d.floats(*given["x"].shape)) if given["residual"] is None else None}


def _adaptive_norm(d):
    given = _norm(d, layer=True)
    (rows, cols), residual = given["x"].shape, given["residual"]
    shape = d.pick((rows, cols), (1, rows, cols), *[(3, rows // 3, cols)] * 2 * (rows % 3 == 0))

    def modulation():
        return d.maybe(d.floats(*d.pick((), (1, 1), shape[:1], (shape[0], 1)), cols), 0.7)

    return given | {
        "x": given["x"].reshape(shape),
        "weight": d.maybe(given["weight"]),
        "residual": None if residual is None else residual.reshape(shape),
        "gate": None if residual is None else modulation(),
        "scale": modulation(),
        "shift": modulation(),
        "norm": d.pick("layer", "rms"),
        "scale_offset": d.maybe(0.5),
    }


def _quantisation(d):
    scale = d.maybe(np.float32(20), 0.3)
    return {
        "target_type": np.zeros((), d.pick(*EIGHT_BITS)),
        "scale": scale,
        "sum_per_token": scale is None and d.flip(),
    }


def _norm_quant(d, layer):
    given = _norm(d, layer=True) | _quantisation(d) | {"zero_centered": None}
    given |= {"clamp_min": d.maybe(-1.5, 0.3), "clamp_max": d.maybe(2.0, 0.3)}
    if not layer:
        return given | {"row_count": None}
    return given | {"smoothing": d.maybe(d.factors(given["x"].shape[1])), "return_y": d.flip()}


def _norm_grad(d):
    given = _norm(d, layer=False) | {"row_count": None, "weight_grad": d.flip(0.8)}
    return given | {
        "dy": d.floats(*given["x"].shape),
        "dx_plus_residual": given.pop("residual"),
        "residual": None,
    }


def _activation(d):
    (rows, cols), name = _rows_and_cols(d), d.pick(*ACTIVATIONS)
    return {"x": d.floats(rows, cols * (1 + ("glu" in name))), "activation": name}


def _result_shape(given):
    rows, cols = given["x"].shape
    return rows, cols // (1 + ("glu" in given["activation"]))


def _with_up_apart(d, given):
    if "glu" not in given["activation"] or d.flip():
        return given
    return given | dict(zip(("x", "up"), np.split(given["x"], 2, 1), strict=True))


def _activation_grad(d):
    given = _activation(d)
    return _with_up_apart(d, given) | {"dy": d.floats(*_result_shape(given)), "return_y": d.flip()}


def _cross_entropy(d):
    rows, cols = _rows_and_cols(d)
    labels = np.where(d.mask(rows), d.ints(0, cols - 1, rows, dtype=np.int64), np.int64(-100))
    return {"logits": d.floats(rows, cols, scale=3), "labels": labels, "label_smoothing": d.maybe(0.1)}


def _cross_entropy_grad(d):
    given = _cross_entropy(d)
    forward = run_raw(Node("CrossEntropy", {name: given[name] for name in ("logits", "labels")}, {}), "cpu")
    dlosses = d.floats(len(given["labels"]), dtype=np.float32)
    return given | {"normalisers": forward["normalisers"], "dlosses": dlosses}


def _embedding_grad(d):
    tokens, rows, cols = d.size(3, 6, 1, 100, 9000), d.size(4, 7, 1, 2, 5000), d.size(8, 13, 64, 200)
    return {
        "dy": d.floats(tokens, cols),
        "ids": d.ints(-rows, rows - 1, tokens, dtype=np.int64),
        "rows": np.int64(rows),
        "residual": d.maybe(d.floats(rows, cols)),
        "padding_index": d.maybe(0),
    }


def _quantize(d):
    given = _activation(d)
    rows, cols = _result_shape(given)
    return given | _quantisation(d) | {"smoothing": d.maybe(d.factors(cols)), "row_count": d.row_count(rows)}


def _softmax(d):
    (rows, cols), causal = _rows_and_cols(d), d.flip()
    shape = (2, 1 + rows // 2, cols)
    return {
        "x": d.floats(*shape, scale=3),
        "mask": d.maybe(d.mask(*d.broadcast_of(*shape))),
        "row_offset": d.maybe(d.ints(-2, cols, dtype=np.int64)) if causal else None,
        "scale": d.pick(1.0, 0.125, -0.5),
        "causal": causal,
    }


def _softmax_grad(d):
    given = _softmax(d)
    shape = given["x"].shape
    y = (d.factors(*shape) / shape[-1]).astype(d.dtype)
    if given["causal"]:
        offset = shape[2] - shape[1] if given["row_offset"] is None else given["row_offset"].item()
        y[:, ~np.tri(*shape[1:], offset, dtype=bool)] = 0
    return given | {"x": None, "mask": None, "y": y, "dy": d.floats(*shape, scale=min(shape[-1], 1000))}


def _gemm_sizes(d):
    m = d.size(2, 5, 1, 8, 13, 16, 30, 50, 64, 130, 700, 2200)
    n = d.size(6, 16, 50, 96, 400, 1040, 2304, *[9000] * (m <= 64))
    return m, n, d.size(8, 12, 64, 100, 128, 256, 576, *[2048] * (m * n < 200_000))


def _matmul(d):
    m, n, k = _gemm_sizes(d)
    batch = d.pick((), (), (3,), (2, 3)) if m * n < 100_000 else ()
    trans_a, trans_b = d.flip(), d.flip()
    return {
        "a": d.floats(*d.broadcast_of(*batch), *((k, m) if trans_a else (m, k))),
        "b": d.floats(*d.broadcast_of(*batch), *((n, k) if trans_b else (k, n)), scale=k**-0.5),
        "residual": None if batch else d.maybe(d.floats(m, n)),
        "trans_a": trans_a,
        "trans_b": trans_b,
        "tf32": d.flip(0.2),
    }


def linear_of(d, m, n, k):
    return {
        "x": d.floats(m, k),
        "weight": d.floats(n, k, scale=k**-0.5),
        "bias": d.maybe(d.floats(n)),
        "row_count": d.row_count(m),
        "activation": d.pick(*ACTIVATIONS),
    }


def _linear(d):
    return linear_of(d, *_gemm_sizes(d))


def _residual_for(d, given):
    return d.maybe(d.floats(len(given["x"]), len(given["weight"]) // (1 + ("glu" in given["activation"]))))


def folded_around(d, given):
    """A linear layer with a norm and a residual."""
    norm = d.pick("rms", "layer")
    weight = d.maybe(d.floats(given["x"].shape[1], dtype=d.pick(d.dtype, np.float32)), 0.7)
    has_bias = weight is not None and norm == "layer" and d.flip()
    return given | {
        "norm_weight": weight,
        "norm_bias": d.floats(len(weight), dtype=weight.dtype) if has_bias else None,
        "residual": _residual_for(d, given),
        "row_count": None,
        "norm": norm,
        "zero_centered": d.flip(),
    }


def _fused_linear(d):
    return folded_around(d, _linear(d))


def _in_8_bits(d, given, dtypes=EIGHT_BITS):
    (n, k), dtype = given["weight"].shape, d.pick(*dtypes)
    return given | {
        "weight": d.quantised(dtype, n, k),
        "weight_scale": d.factors(n) / np.float32(64 * k**0.5),
    }


def _many_rows_in_fp8(d):
    """The least for Hopper's kernel for a short k, in which some blocks change their weights."""
    given = linear_of(d, 18600, 520, 144) | {"activation": "gelu", "row_count": None}
    return _in_8_bits(d, given, EIGHT_BITS[1:]) | {
        "x": d.quantised(EIGHT_BITS[1], *given["x"].shape),
        "target_type": d.floats(),
        "scale": np.float32(64),
    }


def _quant_linear(d):
    if d.seed == 10 and not d.small:  # aligned, and in fp16
        return _many_rows_in_fp8(d)
    given = _in_8_bits(d, _linear(d))
    (m, k), n = given["x"].shape, len(given["weight"])
    given |= {
        "x": d.quantised(given["weight"].dtype, m, k),
        "target_type": d.floats(),
        "residual": _residual_for(d, given),
    }
    given |= {"row_scale": d.factors(m, 1) / 64} if d.flip(0.7) else {"scale": np.float32(64)}
    return given | ({"zero_point": d.factors(n), "row_sum": d.factors(m, 1)} if d.flip(0.25) else {})


def _fused_quant_linear(d):
    given = _in_8_bits(d, _fused_linear(d))
    smoothing = d.maybe(d.factors(given["x"].shape[1])) if given["norm_weight"] is None else None
    return given | {"scale": d.maybe(np.float32(30), 0.3), "smoothing": smoothing, "zero_centered": None}


def _sample_tokens(d):
    rows = d.size(2, 3, 1, 9)
    given = {"logits": d.floats(rows, d.size(11, 16, 1, 1000, 32000, 50257), scale=5)}
    if d.flip(0.25):
        return given
    return given | {
        "uniform": d.factors(rows, low=0, high=0.99),
        "temperature": d.maybe(d.factors(*d.broadcast_of(rows), high=1)),
        "top_k": d.maybe(d.ints(0, 50, *d.broadcast_of(rows))),
        "top_p": d.maybe(d.factors(*d.broadcast_of(rows), high=1)),
        "min_p": d.maybe(d.factors(*d.broadcast_of(rows), low=0, high=0.5)),
    }


def _adjust_logits(d):
    batch, nodes, vocabulary = d.size(2, 3, 1, 9), d.size(1, 3, 1, 20), d.size(11, 16, 1, 4096, 9001)
    starts = np.cumsum([0, *d.ints(0, d.size(6, 9, 1500), batch)], dtype=np.int32)
    step = max(vocabulary // 3, 1)  # few ids, so that words and n-grams match
    given = {
        "logits": d.floats(batch * nodes, vocabulary, scale=5),
        "input_ids": np.maximum(d.ints(-1, 3, batch, nodes) * step, -1),
        "history": d.ints(0, 4, starts[-1] + 1) * step,
        "history_starts": starts,
        "prompt_lengths": d.ints(0, 5, batch),
        "ancestors": d.maybe(d.mask(batch, nodes, nodes)),
        "repetition_penalty": d.maybe(d.factors(batch), 0.7),
        "presence_penalty": d.maybe(d.factors(batch, low=-1)),
        "frequency_penalty": d.maybe(d.factors(batch, low=-1) / 16),
        "no_repeat_ngram_size": d.maybe(d.ints(0, 4, batch)),
    }
    given["timestamp_ids"] = d.maybe(d.ints(0, 4, batch, 3) * step)
    if d.flip():
        given["token_masks"] = d.ints(-(2**31), 2**31 - 1, 2, -(-vocabulary // 32))
        given["mask_rows"] = d.ints(-1, 1, batch * nodes)
    if d.flip(0.3):
        return given
    rules = d.size(4, 7, 0, 1200)
    return given | {
        "rule_tokens": np.maximum(d.ints(-1, 3, rules, d.size(1, 2, 4)) * step, -1),
        "rule_bias": d.factors(rules, low=-1, high=1),
        "rule_until": d.ints(0, 900, rules),
        "rule_spans": np.sort(d.ints(0, rules, batch, 2)),
    }


def _token_log_probs(d):
    rows, vocabulary = d.size(2, 3, 1, 9), d.size(11, 16, 1, 1000, 32000, 50257)
    return {
        "logits": d.floats(rows, vocabulary, scale=5),
        "tokens": d.ints(-1, vocabulary - 1, rows),
        "top": min(d.size(0, 3, 32), vocabulary),
    }


def _pack_tokens(d):
    mask = d.mask(d.size(2, 3, 1, 70, 1100), d.size(5, 8, 1, 128, 700))
    return {"mask": mask.astype(d.pick(np.bool_, np.int32, np.int64))}


def _take_rows(d):
    rows, cols = _rows_and_cols(d)
    return {"x": d.floats(rows, cols), "indices": d.ints(-1, rows - 1, 2, d.size(3, 4, 17))}


def _embed_layer_norm(d):
    given = _norm(d, layer=True)
    (count, cols), tokens = given["x"].shape, (2, d.size(3, 4, 17))
    given |= dict.fromkeys(["x", "residual", "row_count", "zero_centered"])
    for suffix in ("", "2", "3")[: d.pick(1, 2, 3)]:
        given[f"table{suffix}"] = d.floats(count, cols)
        shape = d.pick(tokens, (1, tokens[1])) if suffix else tokens
        given[f"ids{suffix}"] = d.ints(-count, count - 1, *shape, dtype=np.int64)
    return given | {"sources": d.maybe(d.ints(-1, 2 * tokens[1] - 1, 5))}


def _all_reduce(d):
    return {
        "x": d.floats(*_rows_and_cols(d)),
        "after": d.maybe(d.floats(2)),
        "group": GROUP,
        "size": 1,
        "rank": 0,
    }


MAKERS = {
    "RMSNorm": _rms_norm,
    "LayerNorm": functools.partial(_norm, layer=True),
    "AdaptiveNorm": _adaptive_norm,
    "RMSNormQuant": functools.partial(_norm_quant, layer=False),
    "LayerNormQuant": functools.partial(_norm_quant, layer=True),
    "RMSNormGrad": _norm_grad,
    "LayerNormGrad": _norm_grad,
    "Activation": lambda d: _with_up_apart(d, _activation(d)),
    "ActivationGrad": _activation_grad,
    "CrossEntropy": _cross_entropy,
    "CrossEntropyGrad": _cross_entropy_grad,
    "EmbeddingGrad": _embedding_grad,
    "Quantize": _quantize,
    "Softmax": _softmax,
    "SoftmaxGrad": _softmax_grad,
    "MatMul": _matmul,
    "Linear": _linear,
    "FusedLinear": _fused_linear,
    "QuantLinear": _quant_linear,
    "FusedQuantLinear": _fused_quant_linear,
    "SampleTokens": _sample_tokens,
    "AdjustLogits": _adjust_logits,
    "TokenLogProbs": _token_log_probs,
    "PackTokens": _pack_tokens,
    "TakeRows": _take_rows,
    "EmbedLayerNorm": _embed_layer_norm,
    "AllReduce": _all_reduce,
}
