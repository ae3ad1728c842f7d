"""Runs valid and wrong nodes of every op, for a sanitizer to watch: `python -m tests.nodes cuda`."""

import argparse
import os
import warnings

from tests.nodes import faults
from tests.nodes.examples import OPS, example
from tests.nodes.node import register_lone_group
from tests.nodes.properties import check_raw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", choices=["cpu", "cuda"])
parser.add_argument("ops", nargs="*", default=OPS)
parser.add_argument("--valid", type=int, default=24, help="nodes of each op")
parser.add_argument("--wrong", type=int, default=200, help="nodes of each op")
arguments = parser.parse_args()
warnings.filterwarnings("ignore", ".* encountered in matmul")

for op in arguments.ops:
    if op == "AllReduce":
        register_lone_group(arguments.device)
    accepted = 0
    for generic in "01" if arguments.device == "cuda" else "0":
        os.environ["ORTOPS_GENERIC_KERNELS"] = generic
        # Outputs and scratch start unwritten, so that a read of them shows.
        for seed in range(arguments.valid):
            assert check_raw(example(op, seed), arguments.device, seed % 4 == 3, fills=[None]) is not None
        for seed in range(arguments.wrong):
            accepted += check_raw(faults.spoilt(op, seed), arguments.device, fills=[None]) is not None
    print(f"{op}: passed, and {accepted} of the spoilt nodes ran", flush=True)
