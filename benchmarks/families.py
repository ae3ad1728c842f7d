"""Dense families' decode steps at batch 1, beside a Llama of the same sizes: python -m benchmarks.families"""

import functools
import sys
import tempfile
from typing import Any

import torch
import transformers as hf

from benchmarks.bare_steps import bare_step
from benchmarks.decode import CONTEXT, assert_best
from benchmarks.driver import Row, device_copy, measure
from benchmarks.mixture import seeded_model
from ortops import Generator
from ortops.engine.statistics import Traffic
from ortops.export import export_pretrained

_FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
_SHAPES = {"1B": (16, 2048, 8192, 32, 8, 128256), "a quarter of 8B": (8, 4096, 14336, 32, 8, 32064)}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma": {},
    "gemma3_text": {},
    "phi3": {"partial_rotary_factor": 0.75},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64},
    "olmo2": {},
    "smollm3": {},
    "ministral": {},
    "gpt_neox": {},
}


def _config(family: str, shape: str, is_like_neox: bool) -> Any:
    sizes = dict(zip(_FIELDS.split(), _SHAPES[shape], strict=True))
    if family in ("gemma", "gemma3_text", "ministral"):
        sizes["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    if is_like_neox:  # which has neither GQA nor a gate; the MLPs have about as many weights
        del sizes["num_key_value_heads"]
        sizes["intermediate_size"] = sizes["hidden_size"] * (64 if family == "gpt_neox" else 43) // 16
    shared = {"max_position_embeddings": 4096, "tie_word_embeddings": False, "dtype": "float16"}
    shared |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    return hf.AutoConfig.for_model(family, **sizes, **shared, **_FAMILIES[family])


@functools.cache
def _share(family: str, shape: str, is_like_neox: bool) -> tuple[float, float]:
    """A step's microseconds, and the share of them that a copy of its bytes takes."""
    model = seeded_model(_config(family, shape, is_like_neox))
    if family.startswith("gemma"):  # whose norms add 1, and whose embedding is scaled up
        for weight in (weight for weight in model.parameters() if weight.ndim == 1):
            weight -= 1
        model.get_input_embeddings().weight /= model.config.hidden_size**0.5
    with tempfile.TemporaryDirectory() as folder:
        export_pretrained(model, folder, check=False, verbose=False)  # the tokens are checked
        generator = Generator(folder, cuda_graph=True)
        prompt = torch.randint(model.config.vocab_size, (CONTEXT - 1,)).tolist()
        step, (tokens,) = bare_step(generator, [prompt], decodes=True)
        ids = torch.tensor([prompt + tokens[:-1]], device="cuda")
        assert_best(model(ids, logits_to_keep=len(tokens)).logits, [tokens])
        setup = generator._engine.setup
        copy = device_copy(setup.settings.weight_bytes + Traffic(setup.settings, setup.model).of(CONTEXT))
        times = measure(Row(family, step, {"copy": copy}, "wall")).microseconds
    return times["ortops"], times["copy"] / times["ortops"]


def main() -> None:
    print(torch.cuda.get_device_name())
    for shape in _SHAPES:
        for family in sys.argv[1:] or list(_FAMILIES)[1:]:
            ours, llama = (_share(name, shape, family == "gpt_neox") for name in (family, "llama"))
            sides = (f"{time:.0f} us, {share:.1%} of a copy" for time, share in (ours, llama))
            print(f"{shape}, {family}:", "; Llama: ".join(sides), f"({ours[1] / llama[1]:.3f})")


if __name__ == "__main__":
    main()
