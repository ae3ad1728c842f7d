"""`ortops generate`: the text goes to stdout, and the speed to stderr."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from ortops.cli.devices import providers_for
from ortops.distributed.mesh import Mesh
from ortops.engine.speculative.trees import DynamicTree, StaticTree
from ortops.engine.statistics import Statistics
from ortops.frontend.completion import Piece
from ortops.generator import Generator

_USUAL_NEW_TOKENS = 256


def _prompts(arguments: Namespace, chat: bool) -> list[Any]:
    if arguments.system is None:
        return list(arguments.prompts)
    if not chat:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    system = {"role": "system", "content": arguments.system}
    return [text and [system, {"role": "user", "content": text}] for text in arguments.prompts]


def _print_in_order(pieces: Iterable[Piece], count: int) -> None:
    """A prompt's text streams once those before it have ended."""
    waiting: list[list[Piece]] = [[] for _ in range(count)]
    current = 0
    for piece in pieces:
        waiting[piece.prompt].append(piece)
        while current < count and waiting[current]:
            ready = waiting[current].pop(0)
            print(ready.text, end="\n" if ready.end else "", flush=True)
            current += bool(ready.end)


def _tree(arguments: Namespace) -> DynamicTree | StaticTree | None:
    if arguments.tree is None and arguments.nodes is None and arguments.depth is None:
        return None
    if arguments.no_draft:
        raise ValueError("--tree, --nodes and --depth need the draft head: leave out --no-draft")
    return (StaticTree if arguments.tree == "static" else DynamicTree)(arguments.nodes, arguments.depth)


def _summary(speed: Statistics, drafted: bool) -> str:
    tokens = "token" if speed.prompt_tokens == 1 else "tokens"
    line = f"read {speed.prompt_tokens} {tokens} in {speed.prefill_seconds * 1e3:.0f} ms"
    if speed.decoded_tokens:
        line += f"; decoded {speed.decoded_tokens} at {speed.tokens_per_second:.1f} tokens/s"
        line += f", {speed.bytes_per_second / 1e9:.1f} GB/s"
        line += f", {speed.tokens_per_round:.2f} tokens a round" * drafted
    return line


def main(arguments: Namespace) -> None:
    tree = _tree(arguments)
    generator = Generator(
        arguments.folder,
        providers_for(arguments.device),
        False if arguments.no_cuda_graph else None,
        max_length=arguments.max_length,
        kernels=not arguments.stock,
        draft=True if tree else False if arguments.no_draft else None,
    )
    with Mesh.connected or nullcontext() as mesh, generator:
        if not generator.has_tokenizer:
            raise FileNotFoundError(
                f"{arguments.folder} has no tokenizer.json: use ortops.Generator with token ids"
            )
        chat = generator.has_chat_template and not arguments.raw
        names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "language", "task")
        options = {name: getattr(arguments, name) for name in names}
        if arguments.max_new_tokens is None and not generator.takes_audio:
            options["max_new_tokens"] = _USUAL_NEW_TOKENS
        pieces = generator.stream(_prompts(arguments, chat), chat=chat, tree=tree, **options)
        if mesh and mesh.rank:
            list(pieces)
        else:
            _print_in_order(pieces, len(arguments.prompts))
            print(_summary(generator.statistics, generator.draft), file=sys.stderr)
