"""Trains a small Llama and its draft head on Python's standard library, and decodes held-out prompts."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf

from benchmarks.decode import assert_best
from benchmarks.driver import Row
from examples.train_head import read_tokens, standard_library, train, train_head
from ortops import DynamicTree, Generator, StaticTree
from ortops.export import export_pretrained

LLAMA = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
LLAMA |= {"vocab_size": 4096, "max_position_embeddings": 512}
MODEL_SECONDS, HEAD_SECONDS, SAMPLES = 75, 45, (32, 512)
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 32, 128, 128


def _tokenizer(files: list[Path]) -> Any:
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(
        (file.read_text(errors="replace") for file in files), LLAMA["vocab_size"], show_progress=False
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


def write_pair(root: Path, device: str = "cuda") -> list[list[int]]:
    """Exports root/plain and root/drafted, and gives prompts from the middle of unseen files."""
    files = standard_library()
    held_out = files[::10]
    seen = [file for file in files if file not in held_out]
    tokenizer = _tokenizer(seen)
    tokens = read_tokens(tokenizer, seen).to(device)
    print(f"{len(tokens)} tokens to train on", file=sys.stderr)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA, eos_token_id=None)).to(device)
    with torch.enable_grad():
        train(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, tokens, SAMPLES, MODEL_SECONDS)
        head = train_head(model, tokens, SAMPLES, HEAD_SECONDS)
    for name, draft in (("plain", None), ("drafted", head)):
        export_pretrained(model, root / name, "fp16", tokenizer=tokenizer, draft=draft, verbose=False)
    texts = [ids for file in held_out if len(ids := read_tokens(tokenizer, [file])) >= 4 * PROMPT_TOKENS]
    return [
        ids[len(ids) // 2 :][:PROMPT_TOKENS].tolist() for ids in texts[:: len(texts) // PROMPTS][:PROMPTS]
    ]


def _answers(generator: Generator, prompts: list[list[int]], batch: int, **options: Any) -> tuple[list, str]:
    """Also says how fast decoding was."""
    answers, tokens, rounds, seconds = [], 0, 0, 0.0
    for first in range(0, len(prompts), batch):
        answers += generator.generate(prompts[first : first + batch], NEW_TOKENS, seed=first, **options)
        speed = generator.statistics
        tokens, rounds = tokens + speed.decoded_tokens, rounds + speed.rounds
        seconds += speed.decode_seconds
    return answers, f"{tokens / seconds:.0f} tokens/s, {tokens / rounds:.2f} a round"


def contest(
    plain: Generator, drafted: Generator, prompts: list[list[int]], batch: int, temperature: float, tree: Any
) -> Row:
    """The row's times include the prefills. In fp16, answers may part at a near tie."""
    runs = [
        lambda: _answers(drafted, prompts, batch, temperature=temperature, tree=tree),
        lambda: _answers(plain, prompts, batch, temperature=temperature),
    ]
    for run in runs:  # which captures the graphs
        run()
    (ours, our_speed), (theirs, plain_speed) = (run() for run in runs)
    if not temperature:
        for prompt, answer in zip(prompts, ours, strict=True):
            logits = plain.logits([prompt + answer[:-1]])[0][len(prompt) - 1 :]
            assert_best(torch.from_numpy(logits), answer)
    same = sum(map(list.__eq__, ours, theirs))
    fours = [list(zip(answer, answer[1:], answer[2:], answer[3:], strict=False)) for answer in ours]
    repeated = 1 - sum(len(set(row)) for row in fours) / sum(map(len, fours))
    name = f"batch {batch}, temperature {temperature}, {tree or 'default tree'}"
    print(f"{name}: {our_speed}; plain: {plain_speed}", file=sys.stderr)
    print(f"{same} of {len(prompts)} answers alike, {repeated:.0%} of 4-grams repeated", file=sys.stderr)
    return Row(name, runs[0], {"plain decoding": runs[1]}, "one call")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        prompts = write_pair(Path(root))
        plain, drafted = (
            Generator(Path(root, name), cuda_graph=True, reuse_prefixes=False)
            for name in ("plain", "drafted")
        )
        for case in [
            (1, 0, None),
            (1, 0, StaticTree()),
            (1, 0, DynamicTree(32)),
            (1, 0.7, None),
            (1, 1, None),
            (8, 0, None),
            (32, 0, None),
        ]:
            yield contest(plain, drafted, prompts, *case)
