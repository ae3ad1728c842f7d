"""Reads calibration texts from a file."""

import json
import re
from pathlib import Path

DEFAULT_FILE = Path(__file__).with_name("default_text.txt")
_PLAIN_SUFFIXES, _JSON_SUFFIXES = (".txt", ".text", ".md", ""), (".jsonl", ".ndjson")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def require_characters(text: str, place: str) -> None:
    """JSON's escapes can hold half of a surrogate pair, which no tokenizer takes."""
    if half := _SURROGATE.search(text):
        raise ValueError(f"{place} has {half[0]!r}, which is half of a character: remove it")


def _text_of_record(line: str, place: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON ({error}), expected one whole record a line") from error
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        found = (
            f"the fields {list(record)}"
            if isinstance(record, dict) and "text" not in record
            else repr(text)[:40]
        )
        raise ValueError(f'{place} has {found}, expected a string, or an object with the string "text"')
    require_characters(text, place)
    return text


def read_texts(path: Path) -> list[str]:
    """One for each line that is not blank."""
    suffix = path.suffix.lower()
    if suffix not in (*_PLAIN_SUFFIXES, *_JSON_SUFFIXES):
        raise ValueError(f"the calibration file {path} is neither .txt nor .jsonl")
    try:
        data = path.read_bytes()
        content = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise type(error)(f"the calibration file {path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is neither UTF-8 nor UTF-16 ({error}): save it as UTF-8") from error
    if "\0" in content:
        raise ValueError(f"{path} has zero bytes, expected text: save it as UTF-8")

    texts = []
    for number, line in enumerate(re.split(r"\r*\n|\r", content), 1):
        line = line.lstrip("\ufeff").rstrip()  # joined files have a mark each
        if line and suffix in _JSON_SUFFIXES:
            line = _text_of_record(line, f"{path}, line {number},").rstrip()
        if line:
            texts.append(line)
    if not texts:
        raise ValueError(f"the calibration file {path} has no text")
    return texts
