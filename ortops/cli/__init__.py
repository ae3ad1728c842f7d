"""The `ortops` command. Each subcommand imports what it needs when it runs, so that `info` always starts."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import ortops


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ortops", description="CUDA kernels for transformers in ONNX Runtime."
    )
    parser.add_argument("--version", action="version", version=f"ortops {ortops.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", required=True)

    export = commands.add_parser("export", help="export a Hugging Face model onto the ortops ops")
    export.add_argument("model", help="a hub name, or a local folder")
    export.add_argument("folder", type=Path, help="where model.onnx and its tokenizer are written")
    export.add_argument("--dtype", help="fp32, fp16 or bf16 (default: the checkpoint's)")
    export.add_argument("--no-fuse", action="store_true", help="use standard ONNX ops only")
    export.add_argument("--no-pack", action="store_true", help="let an encoder compute its padding too")
    export.add_argument("--no-check", action="store_true", help="skip the comparison with eager torch")

    run = commands.add_parser("run", help="run a model on text or on saved arrays")
    run.add_argument("model", type=Path, help="an export folder, or an ONNX file")
    run.add_argument(
        "--text", nargs="+", action="extend", default=[], help="texts for the folder's tokenizer"
    )
    run.add_argument(
        "--input", action="append", default=[], metavar="FILE", help="FILE.npz, or NAME=FILE.npy"
    )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    run.add_argument("--device", help="cuda, cuda:N or cpu (default: CUDA where it works)")
    run.add_argument("--cuda-graph", action="store_true", help="run as a CUDA graph")
    run.add_argument("--repeat", type=int, default=0, metavar="N", help="time N further runs")

    commands.add_parser("info", help="show versions, GPUs and ops, and what is missing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        importlib.import_module(f"ortops.cli.{arguments.command}").main(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # ORT's errors share no narrower base
        if arguments.traceback:
            raise
        print(f"ortops: error: {error or repr(error)}", file=sys.stderr)
        return 1
    return 0
