"""Qwen3-30B-A3B's shape in bf16, against vLLM: python -m benchmarks.mixture --vllm PYTHON [--layers 48]

Both sides have the same random weights. Eager torch reads each side's answers, to check them and to count the
experts that they took.
"""

import argparse
import statistics
import tempfile
from typing import Any

import torch
import transformers as hf

from benchmarks.checks import checking, exit_if_wrong
from benchmarks.driver import Row, device_copy, measure
from benchmarks.engine import (
    LONG,
    PROMPT,
    SHORT,
    Result,
    Work,
    figure_of,
    mix,
    print_profile,
    run_ours,
    run_vllm,
    seconds_of,
    workloads,
)
from benchmarks.vllm_peer import seeded_weight
from ortops import Generator
from ortops.engine.statistics import Traffic
from ortops.export import export_pretrained

_MOST_MEAN_GAP = 0.05  # from eager torch's best logit to the chosen token's. A random token's is about 4


def config_of(layers: int) -> hf.Qwen3MoeConfig:
    return hf.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        vocab_size=151936,
        max_position_embeddings=8192,
        dtype="bfloat16",
        architectures=["Qwen3MoeForCausalLM"],
    )


def seeded_model(config: Any) -> Any:
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(seeded_weight(name, weight.shape))
    return model


def _read_eagerly(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> tuple[float, float]:
    """The answers' mean gap, and the distinct experts of a layer in one of their steps."""
    ids = torch.tensor([p + a[:-1] for p, a in zip(prompts, answers, strict=True)], device="cuda")
    count, config = len(answers[0]), model.config
    result = model(ids, logits_to_keep=count, use_cache=False, output_router_logits=True)
    chosen = result.logits.gather(2, torch.tensor(answers, device="cuda")[..., None])[..., 0]
    gap = (result.logits.amax(2) - chosen).float().mean().item()
    routers = torch.stack(result.router_logits).unflatten(1, ids.shape)[:, :, -count:]
    experts = routers.topk(config.num_experts_per_tok).indices  # [layers, batch, steps, top k]
    is_used = torch.zeros_like(routers, dtype=torch.bool).scatter_(3, experts, True).any(1)
    return gap, is_used.sum(2).float().mean().item()


def _report(
    side: str, model: Any, work: dict[str, list[Work]], results: dict[str, list[Result]]
) -> list[float]:
    """Gives the seconds of each batch's step, and of the mix."""
    for name, calls in work.items():
        if name == "the mix":
            pairs = list(zip(calls[-1]["prompts"], results[name][-1][1], strict=True))[::32]
            gaps = [_read_eagerly(model, [p], [a])[0] for p, a in pairs]
            gap, note = max(gaps), f"gap {statistics.mean(gaps):.4f}"
        else:  # the first long call after the warm-up
            gap, experts = _read_eagerly(model, calls[2]["prompts"], results[name][2][1])
            note = f"{experts:.1f} experts a layer, gap {gap:.4f}"
        print(f"{side}, {name}: {note}")
        with checking(f"{side}, {name}"):
            assert gap < _MOST_MEAN_GAP, gap
    return [seconds_of(name, results[name]) for name in work]


def _print_share(generator: Generator, step_seconds: float) -> None:
    setup = generator._engine.setup
    moved = setup.settings.weight_bytes + Traffic(setup.settings, setup.model).of(
        PROMPT + (SHORT + LONG) // 2
    )
    copy_time = measure(Row("copy", device_copy(moved), {}, "wall")).microseconds["ortops"]
    print(f"batch 1 reads {moved / 1e9:.2f} GB, at {copy_time / step_seconds / 1e6:.0%} of a copy's speed")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixture", description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM, to time it too")
    parser.add_argument(
        "--layers", type=int, default=48, help="a layer takes 1.25 GB of the disk, and twice that of the GPU"
    )
    arguments = parser.parse_args()
    config, work = config_of(arguments.layers), workloads()
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in hf.Qwen3MoeForCausalLM(config).named_parameters()}
    theirs = arguments.vllm and run_vllm(arguments.vllm, config, work, shapes)  # it takes the whole GPU
    print(f"{torch.cuda.get_device_name()}, {arguments.layers} layers")
    for name, results in (theirs or {}).items():
        print(f"vLLM, {name}: {figure_of(name, results)}", flush=True)
    model = seeded_model(config)
    peer_times = theirs and _report("vLLM", model, work, theirs)
    with tempfile.TemporaryDirectory() as folder:
        export_pretrained(model, folder, check=False)  # the answers are checked
        torch.cuda.empty_cache()
        generator = Generator(folder, cuda_graph=True)
        ours = {}
        for name, calls in work.items():
            ours[name] = [run_ours(generator, *call.values()) for call in calls]
            print(f"ortops, {name}: {figure_of(name, ours[name])}", flush=True)
        times = _report("ortops", model, work, ours)
        if peer_times:
            print("times vLLM's speed:", *(f"{a / b:.2f}" for a, b in zip(peer_times, times, strict=True)))
        _print_share(generator, times[0])
        print_profile(generator, mix(4))
    exit_if_wrong()


if __name__ == "__main__":
    main()
