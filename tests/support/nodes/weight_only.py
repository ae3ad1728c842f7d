"""Examples of WeightOnlyLinear. Each run of three seeds takes one layout through the three dtypes."""

import numpy as np

from ortops.formats.four_bit import words_for
from tests.support.nodes.draw import EIGHT_BITS
from tests.support.nodes.rows import folded_around, linear_of

# The codes, and the group size.
KINDS = [("int4", 128), ("int4", 32), ("fp4", 32), ("int8", 128), ("int4", 64), ("fp8", 128), ("int8", 0)]
# Rows of x, rows of the weight, and columns.
_LAYOUTS = [
    (1, 70, 576),
    (8, 262, 2064),
    (5, 34, 48),
    (20, 48, 4112),  # which is split among blocks
    (70, 522, 272),
    (130, 264, 144),
    (300, 136, 1040),
    (9, 22, 37),  # which is dequantised first
]


def quantized_weight(d, kind, shape, has_zero_points):
    """The codes, the scales, and the zero points or None, for a weight [..., rows, columns]."""
    (codes, group_size), (*experts, rows, columns) = kind, shape
    of_groups = (*experts, -(-columns // group_size) if group_size else 1, rows)
    scale = d.factors(*of_groups) / np.float32(columns**0.5)
    if "8" in codes:
        return d.quantised(EIGHT_BITS[codes == "fp8"], *shape), scale / np.float32(64), None
    words = d.ints(-(2**31), 2**31 - 1, *experts, rows, words_for(columns))
    zero_point = d.ints(4, 11, *of_groups, dtype=np.int8) if has_zero_points and codes == "int4" else None
    return words, (scale / 4).astype(d.dtype), zero_point


def _weight_only_linear(d):
    m, n, k = (
        (d.pick(3, 20), d.pick(6, 16), d.pick(13, 48)) if d.small else _LAYOUTS[d.seed // 3 % len(_LAYOUTS)]
    )
    kind = KINDS[d.seed % len(KINDS)]
    given = folded_around(d, linear_of(d, m, n, k))
    given["weight"], given["weight_scale"], given["zero_point"] = quantized_weight(d, kind, (n, k), d.flip())
    order = d.rng.permutation(k).astype(np.int32) if d.seed % 5 == 0 else None
    return given | {
        "order": order,
        "row_count": d.row_count(m),
        "group_size": kind[1],
        "fp4": kind[0] == "fp4",
    }


MAKERS = {"WeightOnlyLinear": _weight_only_linear}
