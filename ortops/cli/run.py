"""`ortops run`."""

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortops import formats
from ortops.cli.arrays import read_arrays, save_arrays
from ortops.cli.devices import providers_for
from ortops.frontend.text import Text
from ortops.runtime import arrays
from ortops.runtime.session import InferenceSession


def _tokenize(folder: Path, texts: Sequence[str]) -> dict[str, Any]:
    text = Text(folder)
    if not text.has_tokenizer:
        raise FileNotFoundError(
            f"--text needs {folder / 'tokenizer.json'}, which does not exist: pass token ids with --input"
        )
    tokenizer = text.tokenizer
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise ValueError(f"config.json in {folder} is damaged: {error}") from error
    tokenizer.enable_padding(pad_id=config.get("pad_token_id") or 0)
    encodings = tokenizer.encode_batch(list(texts))

    limit = config.get("max_position_embeddings") or config.get("n_positions") or float("inf")
    if "roberta" in config.get("model_type", ""):
        limit -= 2  # its positions start after the padding id
    for number, encoding in enumerate(encodings, 1):
        if not 0 < (count := sum(encoding.attention_mask)) <= limit:
            raise ValueError(f"text {number} has {count} tokens, expected 1 to {limit}")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(e, field) for e in encodings], np.int64) for name, field in fields.items()
    }


def main(arguments: Namespace) -> None:
    if arguments.output and not arguments.output.absolute().parent.is_dir():
        raise FileNotFoundError(f"--output is in {arguments.output.parent}, which is not a folder")
    model = formats.whole_export(arguments.model)
    if model.is_dir() and "generation" in (formats.read_manifest(model) or {}):
        raise ValueError(
            f"{arguments.model} holds a decoder with a KV cache: "
            "use `ortops generate`, or export it with --no-cache"
        )
    session = InferenceSession(model, providers_for(arguments.device), arguments.cuda_graph)
    types = {entry.name: entry.type for entry in session.get_inputs()}
    feed = {}
    if arguments.text:
        folder = model if model.is_dir() else model.parent
        feed = {name: ids for name, ids in _tokenize(folder, arguments.text).items() if name in types}
    for option in arguments.input:
        feed |= read_arrays(option)
    if missing := [f"{e.name} {e.type} {e.shape}" for e in session.get_inputs() if e.name not in feed]:
        raise ValueError(f"give --text or --input for {'; '.join(missing)}")
    feed = {
        name: arrays.converted(array, arrays.declared_onnx_type(types.get(name, "")))
        for name, array in feed.items()
    }

    outputs = {}
    for entry, output in zip(session.get_outputs(), session.run(None, feed), strict=True):
        output = np.asarray(output)
        # .npy has no bf16 or fp8, and fp32 holds both exactly.
        outputs[entry.name] = output if output.dtype.isbuiltin == 1 else output.astype(np.float32)
        first = np.array2string(outputs[entry.name].ravel()[:4], precision=4)
        print(f"{entry.name}: {output.dtype} {list(output.shape)}, starting {first}")
    for provider, counts in session.placement().items():
        ours = sum(count for name, count in counts.items() if "::" in name)
        print(f"{provider}: {counts.total()} nodes, {ours} of them ortops")
    if arguments.output:
        save_arrays(arguments.output, outputs)

    times = []
    for _ in range(arguments.repeat):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    if times:
        print(f"{statistics.median(times) * 1e3:.3f} ms a run (median of {len(times)})")
