"""The names and the version of what ortops writes. docs/export.md describes the format."""

import json
import logging
from pathlib import Path
from typing import Any

VERSION = 2
VERSION_KEY = "ortops.format_version"  # in an ONNX file's metadata

GRADIENT_SUFFIX = ".grad"  # after an input's name, for the output that is its gradient

MODEL_FILE = "model.onnx"
MANIFEST_FILE = "ortops.json"
EARLIER_FOLDER = ".ortops-earlier"  # holds a folder's export while another replaces it


def not_onnx(source: object) -> ValueError:
    return ValueError(f"{source} is not an ONNX file, or is cut short")


def check_version(version: object, source: object) -> None:
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{source} has format version {version}, and this ortops reads up to {VERSION}: upgrade it"
        )


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a folder that `export_pretrained` did not write."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        return None
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}): delete it, or export the model again") from error
    check_version(version, folder)
    return manifest


def required_manifest(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder: write one with `ortops export MODEL {folder}`")
    if (manifest := read_manifest(folder)) is None:
        raise FileNotFoundError(
            f"{folder} has no {MANIFEST_FILE}, so it is damaged, or `ortops export` did not write it"
        )
    return manifest


def whole_export(folder: Path) -> Path:
    """`folder`, or where its earlier export stands if a kill cut the next one short."""
    earlier = folder / EARLIER_FOLDER
    if not earlier.is_dir():
        return folder
    logging.getLogger("ortops").warning(
        "ortops: an export to %s did not finish; using the one before", folder
    )
    return earlier


def model_file(path: Path) -> Path:
    """The ONNX file at `path`, or in the export folder `path`."""
    if path.is_dir():
        path = whole_export(path)
        read_manifest(path)
        path = path / MODEL_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    return path
