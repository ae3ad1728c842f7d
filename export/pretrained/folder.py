"""The files of an export folder beside its graphs: the config, the preprocessing and the manifest."""

import dataclasses
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import ortops
from ortops import formats
from ortops.export.options import Options, Source
from ortops.export.pretrained.text_settings import text_settings
from ortops.formats import encoding
from ortops.formats.generation import TOOL_TEMPLATE_FILE, Settings
from ortops.runtime import arrays


def require_ours_or_free(folder: Path) -> None:
    if formats.read_manifest(folder) is None and (folder / "config.json").exists():
        raise FileExistsError(f"{folder} holds a model that ortops did not export: choose another folder")


def write_metadata(
    folder: Path, source: Source, options: Options, settings: Settings | None, ranges: Sequence[str]
) -> None:
    """After the graphs, as the manifest lists every file."""
    source.model.config.to_json_file(folder / "config.json")
    if source.tokenizer is not None:
        source.tokenizer.save_pretrained(folder)
        flatten_chat_templates(folder)
    for name, content in source.processor_files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    key, entry = (
        ("generation", settings) if settings else (encoding.MANIFEST_KEY, text_settings(source, ranges))
    )
    files = sorted(path.name for path in folder.iterdir())
    manifest = {
        "format_version": formats.VERSION,
        "ortops_version": ortops.__version__,
        "architecture": type(source.model).__name__,
        "dtype": arrays.dtype_name(source.dtype),
        **({"quantize": options.quantization.name} if options.quantization else {}),
        key: dataclasses.asdict(entry) if entry else None,
        "files": files,
        "data_bytes": {name: (folder / name).stat().st_size for name in files if name.endswith(".data")},
    }
    (folder / formats.MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")


def flatten_chat_templates(folder: Path) -> None:
    """An export is a flat list of files. Of the further chat templates, only that for tools is ever used."""
    further = folder / "additional_chat_templates"
    if (further / "tool_use.jinja").exists():
        (further / "tool_use.jinja").rename(folder / TOOL_TEMPLATE_FILE)
    shutil.rmtree(further, ignore_errors=True)
