"""What a folder holds for `ortops.Encoder`. docs/embedding.md describes the format."""

import dataclasses
from pathlib import Path

from ortops import formats
from ortops.formats.generation import check_files, damaged, is_a

MANIFEST_KEY = "encoder"
EMBEDDING_OUTPUT = "sentence_embedding"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The manifest's entry. That is null for a model without text inputs or without a tokenizer."""

    vocab_size: int
    pad_token_id: int
    token_types: bool  # whether the tokenizer passes them on; otherwise they are zeros
    max_seq_length: int | None  # in tokens, with the special ones
    truncation_side: str
    do_lower_case: bool = False
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # a Pooling's include_prompt
    truncate_dim: int | None = None
    obstacle: str | None = None  # why the graph cannot give the checkpoint's results for a text


def read_settings(folder: Path) -> Settings:
    """Also checks that no file of the export is missing, and that its weights are whole."""
    if folder.is_file():
        raise NotADirectoryError(
            f"{folder} is a file, expected the folder of an export, such as {folder.parent}"
        )
    manifest, path = formats.required_manifest(folder), folder / formats.MANIFEST_FILE
    kind = manifest.get("architecture")
    if "generation" in manifest:
        raise ValueError(f"{folder} holds a {kind} with a KV cache: use ortops.Generator")
    if MANIFEST_KEY not in manifest:
        raise ValueError(
            f"{folder} is from an ortops that saved neither the pooling nor the settings for texts: "
            "export the model again"
        )
    if (given := manifest[MANIFEST_KEY]) is None:
        raise ValueError(
            f"{folder} holds a {kind} without text inputs or without a tokenizer: run it with "
            "ortops.InferenceSession, or export a text model again with tokenizer="
        )
    if not isinstance(given, dict):
        raise damaged(path, "it lacks its settings")
    fields = dataclasses.fields(Settings)
    for field in fields:
        if field.name not in given or not is_a(given[field.name], field.type):
            found = repr(given[field.name]) if field.name in given else "missing"
            raise damaged(path, f"{field.name} is {found}")
    settings = Settings(**{field.name: given[field.name] for field in fields})
    for name in ("max_seq_length", "truncate_dim"):
        if given[name] is not None and given[name] < 1:
            raise damaged(path, f"{name} is {given[name]}")
    if settings.truncation_side not in ("left", "right"):
        raise damaged(path, f"truncation_side is {settings.truncation_side!r}")
    if settings.obstacle:
        raise ValueError(f"{folder} cannot encode texts, as {settings.obstacle}: use ortops.InferenceSession")
    check_files(folder, manifest.get("files"), manifest.get("data_bytes"))
    return settings
