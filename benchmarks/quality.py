"""What quantisation costs real models, on text that calibration did not see: python -m benchmarks.quality

The text is the language reference that ships with Python, as running prose. This needs no GPU.
int4 is also held against round-to-nearest (RTN) with the same groups.
"""

import argparse
import copy
import itertools
import tempfile
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers as hf
from torch import Tensor
from torch.nn import functional as F

import ortops
from ortops.export import export_pretrained

DECODERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, WINDOW = 8000, 1000
MODES = {
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
    "int8-static": {"quantize": "int8", "static_scales": True, "tolerance": 1.0},
    "fp8-static": {"quantize": "fp8", "static_scales": True},
    "int4": {"quantize": "int4", "group_size": 128},
    "int4-64": {"quantize": "int4", "group_size": 64},
    "int4-32": {"quantize": "int4", "group_size": 32},
}


def _paragraphs() -> list[str]:
    """Without headings, tables and code."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (
        " ".join(block.split()) for block in blocks if block[:1].isalpha() and block.rstrip().endswith(".")
    )
    return list(dict.fromkeys(prose))


def _perplexity(logits_of: Callable[[Tensor], object], windows: Tensor) -> float:
    losses = [F.cross_entropy(torch.as_tensor(logits_of(ids))[:-1], ids[1:]) for ids in windows]
    return float(torch.stack(losses).mean().exp())


def _rounded_to_nearest(model: hf.PreTrainedModel, group_size: int) -> hf.PreTrainedModel:
    """A copy with 16 levels from each group's least weight to its largest. The LM head stays in floats."""
    model = copy.deepcopy(model)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | hf.Conv1D):
            weight = layer.weight.T if isinstance(layer, hf.Conv1D) else layer.weight
            for group in weight.split(group_size, 1):
                low, high = group.aminmax(dim=1, keepdim=True)
                scale = (high - low).clamp(min=1e-9) / 15
                zero = (-low / scale).round()
                group.copy_((((group / scale).round() + zero).clamp(0, 15) - zero) * scale)
    return model


def _perplexity_in_torch(model: hf.PreTrainedModel, windows: Tensor) -> float:
    return _perplexity(lambda ids: model(ids[None]).logits[0], windows)


def measure_decoder(name: str, modes: list[str], dtype: str) -> None:
    ids = hf.AutoTokenizer.from_pretrained(name)("\n".join(_paragraphs()), verbose=False).input_ids
    windows = torch.tensor(ids[:TOKENS]).view(-1, WINDOW)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    before = _perplexity_in_torch(model, windows)
    print(f"{name}, eager fp32: perplexity {before:.3f}")
    for mode in modes:
        with tempfile.TemporaryDirectory() as folder:
            export_pretrained(model, folder, dtype, **MODES[mode], verbose=False)
            with ortops.Generator(folder) as generator:
                after = _perplexity(lambda ids: generator.logits([ids.tolist()])[0], windows)
        print(f"{name}, {mode}: perplexity {after:.3f} ({after / before - 1:+.2%})")
        if group_size := MODES[mode].get("group_size"):
            nearest = _perplexity_in_torch(_rounded_to_nearest(model, group_size), windows)
            rise, share = nearest / before - 1, (after - before) / (nearest - before)
            print(f"{name}, RTN: perplexity {nearest:.3f} ({rise:+.2%}); {mode} has {share:.2f} of that rise")


def measure_encoder(name: str, modes: list[str], dtype: str) -> None:
    """The cosine between mean-pooled embeddings."""
    encoded = hf.AutoTokenizer.from_pretrained(name)(_paragraphs(), truncation=True, max_length=256).input_ids
    totals = itertools.accumulate(map(len, encoded))
    texts = [
        torch.tensor([ids]) for ids, total in zip(encoded, totals, strict=True) if total - len(ids) < TOKENS
    ]
    model = hf.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    expected = torch.cat([model(ids).last_hidden_state.mean(1) for ids in texts])
    for mode in modes:
        with tempfile.TemporaryDirectory() as folder:
            export_pretrained(model, folder, dtype, **MODES[mode], verbose=False)
            session = ortops.InferenceSession(folder)
        feeds = (
            {"input_ids": x, "attention_mask": torch.ones_like(x), "token_type_ids": 0 * x} for x in texts
        )
        found = torch.cat([session.run(["last_hidden_state"], feed)[0].float().mean(1) for feed in feeds])
        cosines = F.cosine_similarity(found, expected)
        print(
            f"{name}, {mode}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}, {len(texts)} texts"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--decoders", nargs="*", default=DECODERS)
    parser.add_argument("--encoders", nargs="*", default=[ENCODER])
    parser.add_argument("--dtype", default="fp16", help="of all but the GEMMs")
    arguments = parser.parse_args()
    with torch.no_grad():
        for name in arguments.decoders:
            measure_decoder(name, arguments.modes, arguments.dtype)
        for name in arguments.encoders:
            measure_encoder(name, arguments.modes, arguments.dtype)


if __name__ == "__main__":
    main()
