"""What a generation folder holds. docs/generation.md describes the format."""

import dataclasses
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
    # With a draft head.
    draft_weight_bytes: int | None = None  # that the head reads for one layer of a tree


def is_a(value: object, kind: Any) -> bool:
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        return any(is_a(value, part) for part in parts)
    if container is None:
        return type(value) is kind
    entries: Any = value.values() if isinstance(value, dict) else value
    return type(value) is container and all(is_a(entry, parts[-1]) for entry in entries)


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
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: write one with `ortops export MODEL {folder}`")
    manifest = formats.read_manifest(folder)
    if manifest is None:
        raise FileNotFoundError(
            f"{folder} has no {formats.MANIFEST_FILE}, so it is damaged, or `ortops export` did not write it"
        )
    path = folder / formats.MANIFEST_FILE
    if "generation" not in manifest:
        raise ValueError(
            f"{folder} holds a {manifest.get('architecture')} without a KV cache, which cannot generate; "
            f"these can: {', '.join(formats.GENERATING_ARCHITECTURES)}"
        )
    given = manifest["generation"]
    if not isinstance(given, dict):
        raise damaged(path, "it lacks its settings")
    fields = dataclasses.fields(Settings)
    for field in fields:
        absent = field.name not in given and field.default is dataclasses.MISSING
        if absent or not is_a(given.get(field.name), field.type):
            raise damaged(path, f"{field.name} is {'missing' if absent else repr(given.get(field.name))}")
    check_files(folder, manifest.get("files"), manifest.get("data_bytes"))
    return Settings(**{field.name: given[field.name] for field in fields if field.name in given})
