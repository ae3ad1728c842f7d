"""Arrays in .npy and .npz files."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np


def read_arrays(option: str) -> dict[str, Any]:
    name, _, file = ("", "", option) if Path(option).exists() else option.partition("=")
    try:
        loaded = np.load(file or option, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file or option} is not a .npy or .npz file of numbers") from error
    if not name:
        raise ValueError(f"{option} holds one unnamed array: pass it as NAME={option}")
    return {name: loaded}


def save_arrays(path: Path, outputs: dict[str, Any]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, **outputs)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
