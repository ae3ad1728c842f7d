"""`ortops embed`: the file is read and written in blocks, so it need not fit in memory."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ortops.cli.devices import providers_for
from ortops.cli.lines import read_lines
from ortops.encoder import Encoder
from ortops.progress import counting, step

_BLOCK_TEXTS, _BLOCK_CHARACTERS = 1 << 15, 1 << 25


def _blocks(lines: Iterator[str]) -> Iterator[list[str]]:
    while True:
        block, size = [], 0
        for line in itertools.islice(lines, _BLOCK_TEXTS):
            block.append(line)
            if (size := size + len(line)) > _BLOCK_CHARACTERS:
                break
        if not block:
            return
        yield block


def _require_paths(texts: Path, output: Path) -> None:
    if not texts.exists() or texts.is_dir():
        raise FileNotFoundError(f"{texts} is not a file, expected one with a text on each line")
    if output.exists() and output.samefile(texts):
        raise ValueError(f"the output {output} is the file of texts: choose another")
    if output.suffix.lower() != ".npy" or output.is_dir():
        raise ValueError(f"the output is {output}, expected the name of a .npy file")
    if not output.absolute().parent.is_dir():
        raise FileNotFoundError(f"the output is in {output.parent}, which is not a folder")


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """numpy pads a header, so that its size does not depend on the number of rows."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    )


def main(arguments: Namespace) -> None:
    texts, output = arguments.texts, arguments.output
    _require_paths(texts, output)
    # A bad line is found before any work. A pipe can be read only once.
    total = sum(1 for _ in read_lines(texts)) if texts.is_file() else None
    encoder = Encoder(arguments.folder, providers_for(arguments.device), batch_tokens=arguments.batch_tokens)
    prompts = {"prompt": arguments.prompt, "prompt_name": arguments.prompt_name}
    rows, width = 0, encoder.embed([], **prompts).shape[1]

    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file, step(f"embedding {texts}"):
            advance = counting(total, "text") if total else False
            _write_header(file, rows, width)
            for block in _blocks(read_lines(texts)):
                try:
                    file.write(encoder.embed(block, **prompts, progress=advance).data)
                except (ValueError, FloatingPointError) as error:
                    raise type(error)(f"{error} (text 0 is line {rows + 1} of {texts})") from error
                rows += len(block)
            _write_header(file, rows, width)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    print(f"{output}: float32 [{rows}, {width}]")
