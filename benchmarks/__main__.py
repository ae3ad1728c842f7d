"""Times the ops against stock ONNX Runtime and torch: python -m benchmarks [FAMILY ...] [--output FOLDER]"""

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from benchmarks import checks
from benchmarks.driver import measure
from tests.support.harness import gpu_problems

# Those with wall times go first: once the profiler has run, every launch takes longer.
FAMILIES = ["encoder", "traced", "embedding", "optimized"]
FAMILIES += ["decode", "quant_decode", "four_bit_decode", "generic", "speculative", "trained_pair", "lengths"]
FAMILIES += ["norm", "matmul", "softmax", "attention", "cached_attention", "few_rows", "quant", "sampling"]
FAMILIES += ["four_bit", "moe", "eagle", "row_grad", "attention_grad", "training"]
PEERS = ["stock ORT", "torch", "torch.compile", "torch flash", "torch efficient", "torch cuDNN", "torch flex"]
PEERS += [
    "torch, fast sums",
    "cuBLAS",
    "ortops generic",
    "ortops fp8",
    "ortops fp16",
    "ortops bf16",
    "MatMulNBits",
    "MatMulNBits, fpA_intB",
    "plain decoding",
]
PEERS += ["stock ORT, sm_80 attention", "ORT's optimizer", "our export"]


def table(results: list[dict[str, Any]]) -> str:
    """Markdown, with times in microseconds."""
    peers = [peer for peer in PEERS if any(peer in result["microseconds"] for result in results)]
    with_copy = any("copy" in result["microseconds"] for result in results)
    header = ["Work", "ortops", *peers, "Best peer / ortops", *["Share of a copy"] * with_copy]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for result in results:
        times = result["microseconds"]
        cells = [
            f"{times[name]:.{2 if times[name] < 10 else 1}f}" if name in times else ""
            for name in ("ortops", *peers)
        ]
        best = min((times[peer] for peer in peers if peer in times), default=None)
        ratio = f"{best / times['ortops']:.2f}" if best else ""
        share = f"{times['copy'] / times['ortops']:.0%}" if "copy" in times else ""
        lines.append([result["name"], *cells, ratio, *[share] * with_copy])
    return _markdown(lines)


def memory_table(results: list[dict[str, Any]]) -> str:
    """Markdown, with peaks in MB. Empty for a family that measures none."""
    names = list(results[0]["peak_bytes"])
    lines = [["Work", *names], ["---", *["---:"] * len(names)]]
    lines += [
        [result["name"], *(f"{result['peak_bytes'][x] / 1e6:.0f}" for x in names)] for result in results
    ]
    return f"\n{_markdown(lines)}" if names else ""


def _markdown(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), help="for FAMILY.json and FAMILY.md"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"no family {sorted(unknown)}, only {FAMILIES}")
    if problems := gpu_problems():
        sys.exit(f"the benchmarks need a GPU, and {problems[0]}")

    arguments.output.mkdir(parents=True, exist_ok=True)
    versions = f"onnxruntime-gpu {onnxruntime.__version__}, torch {torch.__version__}"
    machine = f"{torch.cuda.get_device_name()}, {versions}"
    torch.manual_seed(0)
    for family in sorted(arguments.families, key=FAMILIES.index):
        results, earlier_failures = [], len(checks.failures)
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for row in map(measure, importlib.import_module(f"benchmarks.{family}").rows()):
                results.append(
                    {x: getattr(row, x) for x in ("name", "microseconds", "peak_bytes", "kernels")}
                )
                times = ", ".join(f"{name} {time:.2f} us" for name, time in row.microseconds.items())
                print(f"{row.name}: {times}", file=sys.stderr)
        if len(checks.failures) > earlier_failures:
            continue
        report = f"{machine}\n\n{table(results)}{memory_table(results)}"
        (arguments.output / f"{family}.json").write_text(
            json.dumps({"machine": machine, "rows": results}, indent=1)
        )
        (arguments.output / f"{family}.md").write_text(report)
        print(report, flush=True)
    checks.exit_if_wrong()


if __name__ == "__main__":
    main()
