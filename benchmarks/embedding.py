"""`Encoder.embed` from texts to embeddings on the host, against sentence-transformers' method in torch.

The weights are random. The tokenizer is that in the folder $ORTOPS_BENCH_TOKENIZER, or else MiniLM's.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import ortops
from benchmarks.driver import Row
from ortops.export import export_pretrained
from ortops.export.quantization.texts import DEFAULT_FILE
from ortops.runtime.environment import CUDA
from tests.support.hub import MINILM
from tests.support.sentence_models import MEAN, NORMALIZE, declare

TEXTS = 10_000
BATCH_SIZES = (128, 256, 512)
SMALL = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# The class, its config's settings, and max_seq_length.
MODELS = {
    "all-MiniLM-L6-v2": (hf.BertModel, SMALL, 256),
    "all-mpnet-base-v2": (hf.MPNetModel, {"max_position_embeddings": 514}, 384),
}


def mixed_texts(count: int) -> list[str]:
    """Runs of English words, from a few to several hundred. The median is 50."""
    words, random = DEFAULT_FILE.read_text().split(), np.random.default_rng(0)
    lengths = random.lognormal(np.log(50), 0.9, count).clip(2, 400).astype(int)
    starts = random.integers(len(words) - 400, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def sorted_batches(model: Any, tokenizer: Any, texts: Sequence[str], limit: int, batch: int) -> np.ndarray:
    order, parts = np.argsort([-len(text) for text in texts]), []
    for start in range(0, len(texts), batch):
        part = [texts[index] for index in order[start : start + batch]]
        inputs = tokenizer(part, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        inputs = inputs.to(model.device)
        with torch.inference_mode():
            hidden, mask = model(**inputs)[0], inputs["attention_mask"][..., None]
            means = (hidden * mask).sum(1, dtype=torch.float32) / mask.sum(1)
            parts.append(torch.nn.functional.normalize(means).cpu())
    return torch.cat(parts).numpy()[np.argsort(order)]


def _check(actual: np.ndarray, expected: np.ndarray) -> None:
    """With random weights all embeddings are alike, so errors are relative to what sets a text apart."""
    apart = np.linalg.norm(expected - expected.mean(0), axis=1)
    worst = (np.linalg.norm(actual - expected, axis=1) / apart).max()
    assert worst < 0.1, worst


def _rows_for(name: str, root: Path, texts: list[str], device: str = "cuda") -> Iterator[Row]:
    kind, settings, limit = MODELS[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(os.environ.get("ORTOPS_BENCH_TOKENIZER", MINILM))
    if kind is hf.MPNetModel:
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    with torch.device(device):
        model = kind(kind.config_class(**settings, vocab_size=len(tokenizer))).eval().half()
    model.name_or_path = str(declare(root / "source", MEAN, NORMALIZE, own={"max_seq_length": limit}))
    export_pretrained(model, root / "export", tokenizer=tokenizer, check=False)
    encoder = ortops.Encoder(root / "export", [CUDA] if device == "cuda" else None)

    def peer(texts: Sequence[str], batch: int) -> np.ndarray:
        return sorted_batches(model, tokenizer, texts, limit, batch)

    peer(texts[::10], BATCH_SIZES[-1])  # warms up
    seconds = {}
    for batch in BATCH_SIZES:
        start, expected = time.perf_counter(), peer(texts, batch)
        seconds[batch] = time.perf_counter() - start
    best = min(seconds, key=seconds.__getitem__)
    for _ in range(2):  # the first captures the graphs
        _check(encoder.embed(texts, progress=False), expected)
    assert device != "cuda" or encoder.session.graph_count

    yield Row(
        f"{name}, {len(texts):,} texts, torch in batches of {best}",
        lambda: encoder.embed(texts, progress=False),
        {"torch": lambda: peer(texts, best)},
        "one call",
    )
    query = ["how do CUDA graphs lower the latency of a small model"]
    yield Row(f"{name}, one query", lambda: encoder.embed(query), {"torch": lambda: peer(query, 1)}, "wall")


def rows() -> Iterator[Row]:
    texts = mixed_texts(TEXTS)
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows_for(name, Path(folder), texts)
