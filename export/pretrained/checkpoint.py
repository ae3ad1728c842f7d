"""The small files of a checkpoint, in a folder or on the hub."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Checkpoint(NamedTuple):
    name: str  # a folder or a hub name
    is_loaded_here: bool  # otherwise a model only remembers the name, which may lead nowhere
    revision: str | None = None  # on the hub

    def find(self, file: str) -> Path | None:
        import transformers

        if not self.name:
            return None
        try:
            found = transformers.utils.cached_file(
                self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except OSError:
            if self.is_loaded_here:
                raise
            return None
        return Path(found) if found else None

    def or_else(self, other: "Checkpoint", *files: str) -> "Checkpoint":
        """This one if it has any of the files."""
        return self if any(map(self.find, files)) else other

    def read(self, file: str, kind: type = dict) -> Any:
        """A JSON file, which is empty if it does not exist."""
        path = self.find(file)
        return _read_json(path, kind) if path else kind()

    @contextlib.contextmanager
    def in_utf8(self, *patterns: str) -> Iterator[str]:
        """A name under which transformers reads these text files right.

        It takes plain UTF-8 only, and keeps a byte order mark in a vocabulary or a chat template. So a folder
        that has another encoding is mirrored by links, around copies of those files.
        """
        folder, texts = Path(self.name), {}
        for path in (path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
            if path.suffix == ".json":
                _read_json(path, dict)  # transformers' errors lack the file or the place
            data = path.read_bytes()
            if (encoding := json.detect_encoding(data)) != "utf-8":
                texts[path.name] = data.decode(encoding)
        if not texts:
            yield self.name
            return
        with tempfile.TemporaryDirectory() as mirror:
            for path in folder.iterdir():
                if path.name in texts:
                    Path(mirror, path.name).write_bytes(texts[path.name].encode())
                else:
                    Path(mirror, path.name).symlink_to(path.absolute())
            yield mirror


def _read_json(path: Path, kind: type) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON ({error}): correct it; JSON has no trailing commas or comments"
        ) from error
    if not isinstance(content, kind):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a {kind.__name__}: correct it")
    return content
