"""Examples of MoE. Each run of three seeds takes one layout through the three dtypes."""

import numpy as np

from tests.support.nodes.draw import EIGHT_BITS

INT8, FP8 = EIGHT_BITS
# Tokens, experts, top_k, hidden size, inner size, the weights' 8 bits, and the routing.
_LAYOUTS = [
    (1, 9, 3, 272, 144, None, "even"),
    (330, 7, 2, 144, 80, None, "uneven"),
    (4, 40, 8, 144, 48, INT8, "nan"),
    (150, 5, 2, 80, 144, FP8, "nan"),
    (1, 5, 1, 80, 48, FP8, "one expert"),
    (520, 2, 1, 2056, 24, None, "one expert"),
    (70, 5, 3, 131, 67, None, "uneven"),
    (2100, 300, 4, 16, 24, None, "nan"),
]


def _logits(d, tokens, experts, routing):
    logits = d.floats(tokens, experts, dtype=np.float32)
    if routing == "uneven":  # last tiles of every size, and experts without a token
        logits -= np.arange(experts) * np.float32(0.6)
        logits[:, [1, -1]] = -50
    elif routing == "one expert":
        logits[:, d.pick(0, -1)] = 50
    elif routing == "nan":
        logits[0::7, -1], logits[1::7], logits[2::7, 0], logits[5::7] = np.nan, np.nan, np.inf, -np.inf
    return logits.astype(d.pick(d.dtype, np.float32))


def _moe(d):
    layout = _LAYOUTS[d.seed // 3 % len(_LAYOUTS)]
    if d.small:
        layout = d.pick(2, 7), d.pick(3, 5), d.pick(1, 2), d.pick(8, 13), d.pick(6, 16), layout[5], "even"
    tokens, experts, top_k, width, inner, q_dtype, routing = layout
    activation = d.pick("swiglu", "swiglu", "geglu", "geglu_tanh")
    given = {
        "x": d.floats(tokens, width),
        "router_logits": _logits(d, tokens, experts, routing),
        "norm_weight": d.maybe(d.floats(width, dtype=d.pick(d.dtype, np.float32))),
        "residual": d.maybe(d.floats(tokens, width)),
        "top_k": top_k,
        "normalize": d.flip(),
        "activation": activation,
        "alpha": d.maybe(1.702) if activation == "swiglu" else None,
        "beta": d.maybe(1.0),
        "limit": d.maybe(1.5),
    }
    for layer, rows, terms in (("up", 2 * inner, width), ("down", width, inner)):
        given[f"{layer}_bias"] = d.maybe(d.floats(experts, rows))
        if q_dtype is None:
            given[f"{layer}_weight"] = d.floats(experts, rows, terms, scale=terms**-0.5)
        else:
            given[f"{layer}_weight"] = d.quantised(q_dtype, experts, rows, terms)
            given[f"{layer}_scale"] = d.factors(experts, rows) / np.float32(64 * terms**0.5)
    return given


MAKERS = {"MoE": _moe}
