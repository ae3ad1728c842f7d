"""`ortops generate`: the text goes to stdout, and the speed to stderr."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import nullcontext

from ortops.cli.batch_file import answer_file
from ortops.cli.generation import call_options, open_generator, read_summary, tree_of, with_system
from ortops.distributed.mesh import Mesh
from ortops.engine.statistics import Statistics
from ortops.frontend.completion import Piece
from ortops.frontend.transcript import TimedPiece, clock


def _shown(piece: Piece | TimedPiece, is_last_prompt: bool) -> str:
    """Segments have a line each, and an empty line parts those of two recordings."""
    if not isinstance(piece, TimedPiece):
        return piece.text + "\n" * bool(piece.end)
    lines = (
        f"[{clock(start)} --> {clock(end)}] {' '.join(text.split())}\n"
        for start, end, text, _ in piece.segments
    )
    return "".join(lines) + "\n" * (bool(piece.end) and not is_last_prompt)


def _print_in_order(pieces: Iterable[Piece], count: int) -> None:
    """A prompt's text streams once those before it have ended."""
    waiting: list[list[Piece]] = [[] for _ in range(count)]
    current = 0
    for piece in pieces:
        waiting[piece.prompt].append(piece)
        while current < count and waiting[current]:
            ready = waiting[current].pop(0)
            print(_shown(ready, current == count - 1), end="", flush=True)
            current += bool(ready.end)


def _summary(speed: Statistics, drafted: bool) -> str:
    line = f"{read_summary(speed)} in {speed.prefill_seconds * 1e3:.0f} ms"
    if speed.decoded_tokens:
        line += f"; decoded {speed.decoded_tokens} at {speed.tokens_per_second:.1f} tokens/s"
        line += f", {speed.bytes_per_second / 1e9:.1f} GB/s"
        line += f", {speed.tokens_per_round:.2f} tokens a round" * drafted
    return line


def _answer_prompts(arguments: Namespace) -> None:
    tree = tree_of(arguments)
    generator = open_generator(arguments, tree)
    with Mesh.connected or nullcontext() as mesh, generator:
        options = call_options(arguments, generator, tree)
        prompts = [with_system(text, arguments.system) for text in arguments.prompts]
        pieces = generator.stream(prompts, **options)
        if mesh and mesh.rank:
            list(pieces)
        else:
            _print_in_order(pieces, len(prompts))
            print(_summary(generator.statistics, generator.draft), file=sys.stderr)


def main(arguments: Namespace) -> None:
    if arguments.input and arguments.prompts:
        raise ValueError("PROMPT and --input exclude each other: give one of them")
    if arguments.input:
        return answer_file(arguments)
    if arguments.output:
        raise ValueError("--output needs --input, a file of prompts")
    if not arguments.prompts:
        raise ValueError("there is no prompt: give a PROMPT, or a file of them with --input")
    _answer_prompts(arguments)
