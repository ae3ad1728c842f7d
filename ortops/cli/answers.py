"""Where the answers of `ortops generate --input` go. They finish in any order."""

import itertools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ortops.cli.generation import counted
from ortops.cli.prompt_file import Line

Answer = dict[str, Any]
Keep = Callable[[Line, Answer], None]

# JSON allows these in a string, and some readers end a line at them.
_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _encoded(answer: Answer) -> bytes:
    text = json.dumps(answer, ensure_ascii=False).translate(_SEPARATORS)
    return text.encode(errors="backslashreplace") + b"\n"  # an id may have half of a surrogate pair


def _is_stream(output: Path) -> bool:
    """A pipe or a device, which must not be replaced."""
    return output.exists() and not output.is_file()


def require_paths(source: Path, output: Path | None) -> None:
    if not source.exists() or source.is_dir():
        raise FileNotFoundError(f"{source} is not a file, expected one with a prompt in JSON on each line")
    if output is None:
        with suppress(OSError):  # a replaced sys.stdout may have no descriptor
            if source.is_file() and os.path.samestat(os.fstat(sys.stdout.fileno()), source.stat()):
                raise ValueError(f"stdout is {source}, the file of prompts: choose another")
        return
    if output.exists() and output.samefile(source):
        raise ValueError(f"the output {output} is the file of prompts: choose another")
    if output.is_dir():
        raise ValueError(f"the output {output} is a folder, expected the name of a file")
    if output.exists() and not os.access(output, os.W_OK):
        raise PermissionError(f"the output {output} is read-only")
    if not _is_stream(output):
        if not (folder := output.resolve().parent).is_dir():
            raise FileNotFoundError(f"the output is in {folder}, which is not a folder")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"the output is in {folder}, which is read-only")


def _report_kept(count: int, total: int, where: str) -> None:
    print(f"ortops: stopped early, with {count} of {counted(total, 'answer')} {where}", file=sys.stderr)


@contextmanager
def _streaming(file: BinaryIO, name: str, total: int) -> Iterator[Keep]:
    held: dict[int, tuple[int, Answer]] = {}  # until those before them have finished
    written = 0

    def keep(line: Line, answer: Answer) -> None:
        nonlocal written
        held[line.place] = line.number, answer
        while written in held:
            file.write(_encoded(held.pop(written)[1]))
            written += 1
        file.flush()

    try:
        yield keep
    except BaseException:
        with suppress(OSError):  # the stream may be what has failed
            for _, (number, answer) in sorted(held.items()):
                file.write(_encoded({"line": number} | answer))
            file.flush()
            note = '; those after a gap have their "line"' if held else ""
            _report_kept(written + len(held), total, f"written to {name}{note}")
        raise


def _new_journal(output: Path) -> Path:
    """That of an earlier run holds answers too."""
    for number in itertools.count(1):
        path = output.with_name(f"{output.name}.partial{number if number > 1 else ''}")
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path


def _write_in_order(journal: Path, offsets: list[int], output: Path) -> None:
    whole = output.with_name(f".{output.name}.{os.getpid()}.whole")
    try:
        with journal.open("rb") as source, whole.open("wb") as file:
            shutil.copymode(journal, whole)
            for offset in offsets:
                source.seek(offset)
                answer = json.loads(source.readline())
                del answer["line"]
                file.write(_encoded(answer))
            file.flush()
            os.fsync(file.fileno())
        whole.replace(output)
    finally:
        whole.unlink(missing_ok=True)


@contextmanager
def _journaling(output: Path, total: int) -> Iterator[Keep]:
    """Each answer is in a file as soon as it is finished, so it outlasts even a process that is killed."""
    target, offsets = output.resolve(), [-1] * total
    journal = _new_journal(target if output.is_symlink() else output)
    try:
        with journal.open("wb") as file:
            if target.exists():
                shutil.copymode(target, journal)

            def keep(line: Line, answer: Answer) -> None:
                offset = file.tell()
                file.write(_encoded({"line": line.number} | answer))
                file.flush()
                offsets[line.place] = offset

            print(f"answers are kept in {journal} until {output} is whole", file=sys.stderr)
            yield keep
        _write_in_order(journal, offsets, target)
    except BaseException:
        if journal.stat().st_size:
            _report_kept(total - offsets.count(-1), total, f'kept in {journal}, each with its "line"')
        else:
            journal.unlink()
        raise
    journal.unlink()


@contextmanager
def keeping(output: Path | None, total: int) -> Iterator[Keep]:
    """A file is replaced only once all `total` answers are there."""
    if output is None:
        with _streaming(sys.stdout.buffer, "stdout", total) as keep:
            yield keep
    elif _is_stream(output):
        with output.open("wb") as file, _streaming(file, str(output), total) as keep:
            yield keep
    else:
        with _journaling(output, total) as keep:
            yield keep
