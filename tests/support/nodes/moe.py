"""Examples of MoE. Each run of three seeds takes one layout through the three dtypes."""

import numpy as np

from tests.support.nodes.draw import EIGHT_BITS
from tests.support.nodes.weight_only import quantized_weight

INT8, FP8 = EIGHT_BITS
# Tokens, experts, top_k, hidden size, inner size, the weights' 8 bits or kind of groups, and the routing.
LAYOUTS = [
    (1, 9, 3, 272, 144, None, "even"),
    (330, 7, 2, 144, 80, None, "uneven"),
    (4, 40, 8, 144, 48, INT8, "nan"),
    (150, 5, 2, 80, 144, FP8, "nan"),
    (1, 5, 1, 80, 48, FP8, "one expert"),
    (520, 2, 1, 2056, 24, None, "one expert"),
    (70, 5, 3, 131, 67, None, "uneven"),
    (2100, 300, 4, 16, 24, None, "nan"),
    (1, 6, 3, 272, 144, ("int4", 128), "even"),
    (3, 5, 2, 136, 296, ("fp4", 32), "nan"),
    (330, 7, 2, 144, 80, ("fp4", 32), "uneven"),
    (12, 9, 2, 80, 272, ("int4", 32), "nan"),
    (150, 5, 2, 144, 48, ("fp8", 128), "one expert"),
    (7, 4, 2, 37, 21, ("int4", 64), "even"),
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
    layout = LAYOUTS[d.seed // 3 % len(LAYOUTS)]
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
    has_zero_points = isinstance(q_dtype, tuple) and d.flip()
    for layer, rows, terms in (("up", 2 * inner, width), ("down", width, inner)):
        given[f"{layer}_bias"] = d.maybe(d.floats(experts, rows))
        if q_dtype is None:
            given[f"{layer}_weight"] = d.floats(experts, rows, terms, scale=terms**-0.5)
        elif isinstance(q_dtype, tuple):
            parts = quantized_weight(d, q_dtype, (experts, rows, terms), has_zero_points)
            given |= zip(
                (f"{layer}_{name}" for name in ("weight", "scale", "zero_point")), parts, strict=True
            )
            given |= {"group_size": q_dtype[1], "fp4": q_dtype[0] == "fp4"}
        else:
            given[f"{layer}_weight"] = d.quantised(q_dtype, experts, rows, terms)
            given[f"{layer}_scale"] = d.factors(experts, rows) / np.float32(64 * terms**0.5)
    return given


MAKERS = {"MoE": _moe}
