"""Times vLLM with random weights: python benchmarks/vllm_peer.py FOLDER

FOLDER has a config.json, and calls.json with the prompts and token counts of each call. results.json then has
each call's seconds and answers. The weights are those of model.safetensors, if there is one, or those of
`seeded_weight`, if shapes.json lists them.
It imports nothing of ours, so it can run in an environment of its own.
"""

import json
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def seeded_weight(name: str, shape: Sequence[int]) -> Tensor:
    """The same in every process. The embedding has a few outlier channels, as real ones have."""
    draws = torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()))
    weight = torch.randn(*shape, device="cuda", generator=draws)
    if "embed" in name:
        weight[:, ::500] *= 20
        return weight
    return 1 + weight / 10 if len(shape) == 1 else weight.mul_(shape[-1] ** -0.5)


def _as_in_a_checkpoint(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """That has a tensor for each expert's layer."""
    owner, _, layer = name.rpartition(".")
    if weight.ndim < 3:
        yield name, weight
        return
    parts = ("gate_proj", "up_proj") if layer == "gate_up_proj" else (layer,)
    for index, expert in enumerate(weight):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{owner}.{index}.{part}.weight", matrix


class SeededWorker:
    """vLLM adds this to its worker's class."""

    def load_seeded_weights(self: Any, shapes: dict[str, list[int]]) -> None:
        self.model_runner.get_model().load_weights(
            part for name in shapes for part in _as_in_a_checkpoint(name, seeded_weight(name, shapes[name]))
        )


def main(folder: str) -> None:
    from vllm import LLM, SamplingParams

    calls = json.loads(Path(folder, "calls.json").read_text())
    batch = max(len(call["prompts"]) for call in calls)
    engine = LLM(
        model=folder,
        load_format="safetensors" if Path(folder, "model.safetensors").exists() else "dummy",
        worker_extension_cls="__main__.SeededWorker",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,  # no two prompts share a prefix
        max_model_len=4096,
        max_num_seqs=batch,
        compilation_config={"max_cudagraph_capture_size": batch},
    )
    if (shapes := Path(folder, "shapes.json")).exists():
        engine.collective_rpc("load_seeded_weights", args=(json.loads(shapes.read_text()),))
    results = []
    for call in calls:
        prompts = [{"prompt_token_ids": ids} for ids in call["prompts"]]
        limits = [
            SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False)
            for n in call["counts"]
        ]
        start = time.perf_counter()
        outputs = engine.generate(prompts, limits, use_tqdm=False)
        seconds = time.perf_counter() - start
        answers = [list(output.outputs[0].token_ids) for output in outputs]
        assert list(map(len, answers)) == call["counts"]
        print(f"{len(answers)} prompts, {sum(call['counts'])} new tokens: {seconds:.4f} s", flush=True)
        results.append((seconds, answers))
    Path(folder, "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
