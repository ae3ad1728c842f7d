"""The `ortops` command. Each subcommand imports what it needs when it runs, so that `info` always starts."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import ortops

_DEVICE_HELP = "cuda, cuda:N or cpu (default: CUDA where it works)"


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers with commas between") from None


def _add_engine_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--max-length", type=int, metavar="N", help="the most tokens in a prompt's KV cache")
    command.add_argument(
        "--cache-bytes", type=int, metavar="N", help="the most that the KV cache of all prompts may take"
    )
    command.add_argument("--kv-cache", choices=["fp8"], help="keep the KV cache in 8 bits")
    command.add_argument(
        "--max-batch", type=int, metavar="N", help="the most prompts in a step (default: 256)"
    )
    command.add_argument("--no-draft", action="store_true", help="do not use the folder's draft head")
    command.add_argument("--device", help=_DEVICE_HELP)
    command.add_argument("--no-cuda-graph", action="store_true", help="launch each step's kernels one by one")


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("folder", type=Path, help="what `ortops export` wrote")
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs --api-key or --no-api-key")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000, and 0 takes a free one")
    serve.add_argument("--api-key", metavar="KEY", help="that clients must send (default: $ORTOPS_API_KEY)")
    serve.add_argument("--no-api-key", action="store_true", help="serve other hosts without a key")
    serve.add_argument("--model-name", metavar="NAME", help="in requests (default: the folder's name)")
    serve.add_argument(
        "--max-queue", type=int, metavar="N", help="the most sequences that wait (default: 1024)"
    )
    serve.add_argument(
        "--client-timeout", type=float, metavar="SECONDS", help="for one that stalls (default: 30)"
    )
    serve.add_argument(
        "--chunk-tokens", type=int, metavar="N", help="the most tokens in a step (default: 2048)"
    )
    serve.add_argument("--no-prefix-reuse", action="store_true", help="share no cached prefix among requests")
    _add_engine_flags(serve)
    serve.add_argument("--batch-tokens", type=int, metavar="N", help="the most tokens in an encoder's batch")
    serve.add_argument("--truncate", action="store_true", help="cut an encoder's long texts, and refuse none")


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
    packing = export.add_mutually_exclusive_group()
    packing.add_argument("--pack-tokens", action="store_true", help="let an encoder leave its padding out")
    packing.add_argument("--no-pack", action="store_true", help="let an encoder compute its padding too")
    export.add_argument("--no-check", action="store_true", help="skip the comparison with eager torch")
    export.add_argument(
        "--no-cache", action="store_true", help="a decoder without a KV cache, which cannot generate"
    )
    export.add_argument(
        "--max-length", type=int, metavar="N", help="the most tokens of a sequence (default: the model's own)"
    )
    export.add_argument(
        "--adapter", metavar="LORA", help="a LoRA adapter to merge into the model: a hub name, or a folder"
    )
    export.add_argument("--tp", type=int, default=1, metavar="N", help="split a decoder over N ranks")
    export.add_argument(
        "--draft",
        metavar="HEAD",
        help="an EAGLE or EAGLE-3 head for speculative decoding: a hub name, or a folder",
    )
    export.add_argument(
        "--quantize",
        choices=["int4", "int8", "fp8"],
        help="quantise the linear layers: int4 their weights, int8 and fp8 their inputs too",
    )
    export.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="int4's weights for each scale: 32, 64 or 128 (default: 128)",
    )
    export.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help=".txt or .jsonl, a text a line (default: a built-in text)",
    )
    export.add_argument("--alpha", type=float, help="the strength of smoothing, 0 to 1 (default: 0.5)")
    export.add_argument(
        "--static-scales", action="store_true", help="one scale for a layer's input, not one a token"
    )
    export.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="NAME",
        help="layers not to quantise, such as lm_head; may be repeated",
    )

    optimize = commands.add_parser("optimize", help="move an existing ONNX model onto the ortops ops")
    optimize.add_argument("source", type=Path, help="an ONNX file, which stays as it is")
    optimize.add_argument("destination", type=Path, help="the ONNX file to write")
    optimize.add_argument("--dtype", help="fp16 or bf16, for the new nodes of an fp32 model")
    optimize.add_argument("--tf32", action="store_true", help="let fp32 GEMMs use TF32")
    optimize.add_argument("--pack-tokens", action="store_true", help="let an encoder leave its padding out")
    optimize.add_argument(
        "--example",
        type=Path,
        action="append",
        default=[],
        metavar="FILE.npz",
        help="inputs to try and check the model on; may be repeated",
    )
    optimize.add_argument(
        "--external-data", action="store_true", help="weights in a second file, as over 2 GB"
    )
    optimize.add_argument("--tolerance", type=float, help="of the relative error (default: by the dtype)")

    generate = commands.add_parser("generate", help="generate text from an export folder")
    generate.add_argument("folder", type=Path, help="what `ortops export` wrote")
    # With nargs="*", argparse would refuse a prompt that follows a flag.
    generate.add_argument(
        "prompts", nargs="+", metavar="PROMPT", help="a text, or for Whisper an audio file"
    ).required = False
    generate.add_argument(
        "--input",
        type=Path,
        metavar="FILE.jsonl",
        help='in place of PROMPT: on each line a JSON string, or an object with "prompt" or "messages"',
    )
    generate.add_argument(
        "--output", type=Path, metavar="FILE.jsonl", help="for the answers to --input (default: stdout)"
    )
    generate.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: 256, and for Whisper the whole transcript"
    )
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    generate.add_argument("--top-k", type=int, metavar="K", help="draw among the K best tokens")
    generate.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw among the best tokens that reach P"
    )
    generate.add_argument(
        "--min-p",
        type=float,
        metavar="P",
        help="draw among the tokens at least P times as likely as the best",
    )
    generate.add_argument("--seed", type=int, help="default: a new one each time")
    generate.add_argument(
        "--repetition-penalty", type=float, metavar="X", help="1 for no penalty (default: as saved)"
    )
    generate.add_argument(
        "--presence-penalty", type=float, metavar="X", help="lower a logit by X once its token is generated"
    )
    generate.add_argument(
        "--frequency-penalty", type=float, metavar="X", help="lower it by X each time its token is generated"
    )
    generate.add_argument(
        "--no-repeat-ngram-size", type=int, metavar="N", help="repeat no run of N tokens (default: as saved)"
    )
    generate.add_argument(
        "--min-new-tokens", type=int, metavar="N", help="ban the EOS token until then (default: as saved)"
    )
    generate.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    generate.add_argument("--raw", action="store_true", help="do not use the model's chat template")
    generate.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    generate.add_argument(
        "--language", help="for Whisper, such as de or german (default: as saved, or detected)"
    )
    generate.add_argument("--task", help="for Whisper: transcribe or translate (default: as saved)")
    generate.add_argument(
        "--timestamps", action="store_true", help="for Whisper: give segments with their start and end times"
    )
    generate.add_argument(
        "--condition-on-prev-tokens",
        action=argparse.BooleanOptionalAction,
        help="for Whisper: let each window read the text before it (default: as saved)",
    )
    for name, effect in (
        ("no-speech", "skip a window whose probability of silence is above X, such as 0.6"),
        ("logprob", "a window fails if its mean log-probability is below X, such as -1"),
        ("compression-ratio", "a window fails if it compresses by more than X, such as 1.35"),
    ):
        generate.add_argument(f"--{name}-threshold", type=float, metavar="X", help=f"for Whisper: {effect}")
    generate.add_argument(
        "--fallback-temperatures",
        type=_numbers,
        metavar="T,T",
        help="for Whisper: decode a window that fails again at these, such as 0.2,0.4,0.6,0.8,1",
    )
    generate.add_argument("--tree", choices=["dynamic", "static"], help="of the drafts (default: dynamic)")
    generate.add_argument("--nodes", type=int, metavar="N", help="of that tree (default: by the batch)")
    generate.add_argument("--depth", type=int, metavar="N", help="the most drafts that a round can accept")
    _add_engine_flags(generate)
    generate.set_defaults(max_batch=256)
    generate.add_argument("--stock", action="store_true", help="run on ONNX Runtime without the library")

    _add_serve_flags(commands.add_parser("serve", help="serve an export folder through the OpenAI API"))

    embed = commands.add_parser("embed", help="embed each line of a file with an export folder")
    embed.add_argument("folder", type=Path, help="what `ortops export` wrote")
    embed.add_argument("texts", type=Path, help="a UTF-8 file with one text a line")
    embed.add_argument("output", type=Path, help="the .npy file to write, with an fp32 row for each line")
    prompts = embed.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    prompts.add_argument("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts")
    embed.add_argument("--batch-tokens", type=int, metavar="N", help="the most tokens in a batch")
    embed.add_argument("--device", help=_DEVICE_HELP)

    run = commands.add_parser("run", help="run a model on text or on saved arrays")
    run.add_argument("model", type=Path, help="an export folder, or an ONNX file")
    run.add_argument(
        "--text", nargs="+", action="extend", default=[], help="texts for the folder's tokenizer"
    )
    run.add_argument(
        "--input", action="append", default=[], metavar="FILE", help="FILE.npz, or NAME=FILE.npy"
    )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    run.add_argument("--device", help=_DEVICE_HELP)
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
