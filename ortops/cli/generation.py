"""From the flags of `ortops generate` to a Generator and the options of its calls."""

from argparse import Namespace
from typing import Any

from ortops.cli.devices import providers_for
from ortops.engine.speculative.trees import DynamicTree, StaticTree
from ortops.engine.statistics import Statistics
from ortops.generator import Generator

_USUAL_NEW_TOKENS = 256

# Each is a flag, and a line of --input may have its own value.
NUMBERS = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
)
_FOR_WHISPER = (
    *("language", "task", "condition_on_prev_tokens", "fallback_temperatures"),
    *("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"),
)


def tree_of(arguments: Namespace) -> DynamicTree | StaticTree | None:
    if arguments.tree is None and arguments.nodes is None and arguments.depth is None:
        return None
    if arguments.no_draft:
        raise ValueError("--tree, --nodes and --depth need the draft head: leave out --no-draft")
    return (StaticTree if arguments.tree == "static" else DynamicTree)(arguments.nodes, arguments.depth)


def open_generator(arguments: Namespace, tree: DynamicTree | StaticTree | None) -> Generator:
    return Generator(
        arguments.folder,
        providers_for(arguments.device),
        False if arguments.no_cuda_graph else None,
        max_length=arguments.max_length,
        max_batch=arguments.max_batch,
        cache_bytes=arguments.cache_bytes,
        kv_cache=arguments.kv_cache,
        kernels=not arguments.stock,
        draft=True if tree else False if arguments.no_draft else None,
    )


def call_options(
    arguments: Namespace, generator: Generator, tree: DynamicTree | StaticTree | None
) -> dict[str, Any]:
    if not generator.has_tokenizer:
        raise FileNotFoundError(
            f"{arguments.folder} has no tokenizer.json: use ortops.Generator with token ids"
        )
    chat = generator.has_chat_template and not arguments.raw
    if arguments.system is not None and not chat:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    options = {name: getattr(arguments, name) for name in (*NUMBERS, "stop", *_FOR_WHISPER)}
    if arguments.timestamps:
        options["return_timestamps"] = True
    if arguments.max_new_tokens is None and not generator.takes_audio:
        options["max_new_tokens"] = _USUAL_NEW_TOKENS
    return options | {"chat": chat, "tree": tree}


def with_system(prompt: str | list[dict[str, Any]], system: str | None) -> Any:
    """A conversation keeps its own system message, and an empty text stays one, so that it is refused."""
    if system is None or not prompt:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_own = messages[0].get("role") in ("system", "developer")
    return messages if has_own else [{"role": "system", "content": system}, *messages]


def counted(count: int, unit: str) -> str:
    return f"{count} {unit}{'s' * (count != 1)}"


def read_summary(statistics: Statistics) -> str:
    cached = f" ({statistics.cached_tokens} cached)" if statistics.cached_tokens else ""
    return f"read {counted(statistics.prompt_tokens, 'token')}{cached}"
