"""Runs valid and wrong nodes of every op, for a sanitizer to watch: `python -m tests.support.nodes cuda`."""

import argparse
import itertools
import os
import warnings

import numpy as np

from tests.support.nodes import faults
from tests.support.nodes.examples import OPS, example, swept_seeds
from tests.support.nodes.node import register_lone_group, runnable
from tests.support.nodes.properties import check_raw


def may_use_cublaslt_in_16_bits(node, may_be_ours, is_generic):
    """True unless the node is well inside what docs/ops/gemm.md gives to our kernels."""
    if node.op == "WeightOnlyLinear":
        x = node.inputs.get("x", np.float32(0))
        return x.dtype != np.float32 and not (may_be_ours and x.shape[-1] % 16 == 0)
    if node.op not in ("MatMul", "Linear", "FusedLinear"):
        return False
    if all(x.dtype in (np.float32, np.int32) for x in node.inputs.values()) and not node.attributes.get(
        "tf32"
    ):
        return False
    if node.op == "MatMul" or not may_be_ours:
        return True
    (m, k), n, activation = node.inputs["x"].shape, len(node.inputs["weight"]), node.attributes["activation"]
    has_few_rows = m <= (32 if is_generic else 64) and k % 64 == 0 and k <= 576
    is_gated = "glu" in activation
    wants_tiles = activation in ("gelu", "quick_gelu", "silu") or (is_gated and k <= 576)
    is_batch = not is_generic and 32 < m <= 192 and (activation == "none" or "residual" not in node.inputs)
    has_many_rows = node.op == "Linear" and (wants_tiles or ("row_count" in node.inputs and not is_generic))
    fits_tiles = k % 8 == n % (16 if is_gated else 8) == 0
    return not (has_few_rows or (fits_tiles and (is_batch or has_many_rows)))


def sweep(op, device, is_generic, arguments):
    """Outputs and scratch start unwritten, so that a read of them shows. Gives the wrong nodes that ran."""

    def is_left_out(node, may_be_ours=False):
        return arguments.own_gemms and may_use_cublaslt_in_16_bits(node, may_be_ours, is_generic)

    valid = ((runnable(example(op, seed), device), seed % 4 == 3) for seed in itertools.count())
    kept = (entry for entry in valid if not is_left_out(entry[0], not entry[1]))
    for node, unaligned in itertools.islice(
        kept, swept_seeds(op) if arguments.valid is None else arguments.valid
    ):
        assert check_raw(node, device, unaligned, fills=[None]) is not None
    wrong = itertools.filterfalse(
        is_left_out, (runnable(faults.spoilt(op, seed), device) for seed in range(arguments.wrong))
    )
    return sum(check_raw(node, device, fills=[None]) is not None for node in wrong)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", choices=["cpu", "cuda"])
parser.add_argument("ops", nargs="*", default=OPS)
parser.add_argument("--valid", type=int, help="nodes of each op")
parser.add_argument("--wrong", type=int, default=200, help="nodes of each op")
parser.add_argument("--own-gemms", action="store_true", help="none on cuBLASLt's tensor-core kernels")
arguments = parser.parse_args()
warnings.filterwarnings("ignore", ".* encountered in matmul")

for op in arguments.ops:
    if op == "AllReduce":
        register_lone_group(arguments.device)
    ran = 0
    for is_generic in (False, True) if arguments.device == "cuda" else (False,):
        os.environ["ORTOPS_GENERIC_KERNELS"] = str(int(is_generic))
        ran += sweep(op, arguments.device, is_generic, arguments)
    print(f"{op}: passed, and {ran} of the spoilt nodes ran", flush=True)
