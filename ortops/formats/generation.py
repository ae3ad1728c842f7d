"""What a generation folder holds. docs/generation.md describes the format."""

import dataclasses
import math
import types
import typing
from pathlib import Path
from typing import Any

from ortops import formats

ENCODER_FILE = "encoder.onnx"
DRAFT_FILE = "draft.onnx"
DRAFT_TOKENS_FILE = "draft_tokens.npy"
MEL_FILTERS_FILE = "mel_filters.npy"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "chat_template.tool_use.jinja"  # some tokenizers have another for chats with tools
NEW_PREFIX = "new_"  # before a KV cache's name, for the output that is its new state

# Layers that keep the same slots form a group, with one block table. A window's group is its size, as "4096".
FULL = "full"
CROSS = "cross"
TABLE_PREFIX = "block_table."  # before a group, for its input
BLOCKS_PREFIX = "blocks."  # before a group, for the first axis of its caches

SAMPLING_TYPES = {"do_sample": bool, "temperature": float, "top_k": int, "top_p": float, "min_p": float}


def group_of(window: int | None) -> str:
    return str(window) if window else FULL


def table_axes(group: str) -> list[int | str]:
    return ["sequences", f"width.{group}"]


def cache_axes(group: str, heads: int, head_size: int) -> list[int | str]:
    return [BLOCKS_PREFIX + group, "block_size", heads, head_size]


def decoder_file(rank: int, ranks: int) -> str:
    return formats.MODEL_FILE if ranks == 1 else f"model.rank{rank}.onnx"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The manifest's "generation" entry."""

    vocab_size: int
    max_length: int | None  # the positions that the model has
    eos_token_ids: list[int]
    tp: int
    weight_bytes: int  # that one rank's step reads
    windows: list[int | None]  # of each layer
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]  # for the first new token alone
    # For an encoder-decoder.
    decoder_start_token_id: int | None = None
    # For Whisper.
    language_ids: dict[str, int] | None = None
    task_ids: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    language_codes: dict[str, str] | None = None  # by the language's name
    language: str | None = None  # a key of language_ids; this and the task are the saved defaults
    task: str | None = None
    forced_tokens: list[int] | None = (
        None  # follow the first token, if there is neither a language nor a task
    )
    return_timestamps: bool = False
    max_initial_timestamp_index: int | None = 50  # the original checkpoints', for a folder that lacks it
    condition_on_prev_tokens: bool = False
    prev_sot_token_id: int | None = None
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None
    compression_ratio_threshold: float | None = None
    # With a draft head.
    draft_weight_bytes: int | None = None  # that the head reads for one layer of a tree
    # The checkpoint's saved defaults for each call. Format 1 has none.
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] | None = None
    min_new_tokens: int = 0
    sampling: dict[str, Any] | None = None  # some of SAMPLING_TYPES: which only the server applies

    @property
    def first_timestamp_id(self) -> int | None:
        """Whisper's <|0.00|>, if the model can predict timestamps."""
        before = self.no_timestamps_token_id
        return (
            before + 1
            if before is not None and 0 <= before < self.vocab_size - 1 and self.eos_token_ids
            else None
        )

    @property
    def previous_text_id(self) -> int | None:
        """Whisper's <|startofprev|>. Unless it is saved, transformers takes the last but one suppressed."""
        if self.prev_sot_token_id is not None:
            return self.prev_sot_token_id
        return self.suppress_tokens[-2] if len(self.suppress_tokens) > 1 else None


def is_a(value: object, kind: Any) -> bool:
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        return any(is_a(value, part) for part in parts)
    if container is None:
        return kind is Any or type(value) is kind or (kind is float and type(value) is int)
    entries: Any = value.values() if isinstance(value, dict) else value
    return type(value) is container and all(is_a(entry, parts[-1]) for entry in entries)


def invalid_default(settings: Settings) -> str | None:
    """What is wrong with the saved defaults, which may be of any type."""
    penalty, words = settings.repetition_penalty, settings.bad_words_ids
    if not (is_a(penalty, float) and 0 < penalty < math.inf):
        return f"repetition_penalty is {penalty!r}, expected a number above 0"
    for name in ("no_repeat_ngram_size", "min_new_tokens"):
        if not (is_a(count := getattr(settings, name), int) and 0 <= count < 2**31):
            return f"{name} is {count!r}, expected an integer from 0 to {2**31 - 1}"
    if words is not None and not isinstance(words, list):
        return f"bad_words_ids is {words!r}, expected a list of lists of token ids"
    for word in words or ():
        if not (is_a(word, list[int]) and word and all(0 <= token < settings.vocab_size for token in word)):
            return f"bad_words_ids has {word!r}, expected a list of token ids below {settings.vocab_size}"
    for name, value in (settings.sampling or {}).items():
        if name not in SAMPLING_TYPES:
            return f"sampling has {name!r}, expected some of {', '.join(SAMPLING_TYPES)}"
        if not (is_a(value, kind := SAMPLING_TYPES[name]) and math.isfinite(value)):
            return f"{name} is {value!r}, expected {'a finite ' * (kind is float)}{kind.__name__}"
    return None


def invalid_whisper_default(settings: Settings) -> str | None:
    """As `invalid_default`."""
    for name in ("return_timestamps", "condition_on_prev_tokens"):
        if not is_a(value := getattr(settings, name), bool):
            return f"{name} is {value!r}, expected true or false"
    for name, kind, least, most, expected in (
        ("max_initial_timestamp_index", int, 0, math.inf, "an integer from 0 on"),
        ("prev_sot_token_id", int, 0, settings.vocab_size - 1, f"a token id below {settings.vocab_size}"),
        ("no_speech_threshold", float, 0, 1, "a probability"),
        ("logprob_threshold", float, -math.inf, math.inf, "a finite number"),
        ("compression_ratio_threshold", float, 0, math.inf, "a finite number from 0 on"),
    ):
        value = getattr(settings, name)
        if value is not None and not (is_a(value, kind) and math.isfinite(value) and least <= value <= most):
            return f"{name} is {value!r}, expected {expected}"
    for name, is_set in (
        ("return_timestamps", settings.return_timestamps),
        ("no_speech_threshold", settings.no_speech_threshold is not None),
    ):
        if is_set and settings.first_timestamp_id is None:
            return f"{name} is set, and needs an eos_token_id, and timestamps after a no_timestamps_token_id"
    return None


def damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}): export the model again")


def lacks_text_extra(need: str) -> RuntimeError:
    return RuntimeError(f"{need}: install ortops with its [text] extra")


def check_files(folder: Path, files: Any, data_bytes: Any) -> None:
    if not is_a(files, list[str]) or not is_a(data_bytes, dict[str, int]):
        raise damaged(folder / formats.MANIFEST_FILE, "it lacks its list of files")
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise FileNotFoundError(
            f"{folder} is damaged, and lacks {', '.join(missing)}: export the model again"
        )
    for name, expected in data_bytes.items():
        if (size := (folder / name).stat().st_size) != expected:
            raise damaged(folder / name, f"it has {size} bytes, expected {expected}")


def read_settings(folder: Path) -> Settings:
    """Also checks that no file of the export is missing, and that its weights are whole."""
    manifest, path = formats.required_manifest(folder), folder / formats.MANIFEST_FILE
    if "generation" not in manifest:
        raise ValueError(
            f"{folder} holds a {manifest.get('architecture')} without a KV cache, which cannot generate; "
            "export a decoder, and leave out cache=False (--no-cache)"
        )
    given = manifest["generation"]
    if not isinstance(given, dict):
        raise damaged(path, "it lacks its settings")
    fields = dataclasses.fields(Settings)
    for field in fields:
        if field.name not in given and field.default is dataclasses.MISSING:
            raise damaged(path, f"{field.name} is missing")
        if field.name in given and not is_a(given[field.name], field.type):
            raise damaged(path, f"{field.name} is {given[field.name]!r}")
    settings = Settings(**{field.name: given[field.name] for field in fields if field.name in given})
    if cause := invalid_default(settings) or invalid_whisper_default(settings):
        raise damaged(path, cause)
    check_files(folder, manifest.get("files"), manifest.get("data_bytes"))
    return settings
