"""Traced transformers as CUDA graphs, against torch.compile's. fp16, with random weights."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn

import ortops
from benchmarks.driver import Row, Run, Tensors, bound, session_of
from ortops.export import export_pretrained, to_onnx
from ortops.export.traced.models import inference_copy
from tests.support import plain_exports, plain_transformers

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN3 |= {"num_key_value_heads": 8, "head_dim": 128, "use_cache": False}
XLM_R = {"vocab_size": 250002, "max_position_embeddings": 514, "type_vocab_size": 1}

TEXT_MODELS: dict[str, Callable[[], nn.Module]] = {
    "ModernBERT-base": lambda: hf.ModernBertModel(hf.ModernBertConfig()),
    "Qwen3-0.6B": lambda: hf.Qwen3Model(hf.Qwen3Config(**QWEN3)),
    "MPNet-base": lambda: hf.MPNetModel(hf.MPNetConfig(max_position_embeddings=514), add_pooling_layer=False),
    "XLM-R base": lambda: hf.XLMRobertaModel(hf.XLMRobertaConfig(**XLM_R), add_pooling_layer=False),
    "Llama in plain torch": lambda: plain_transformers.Llama(12, 1024, 16, 4, 2816, 32000),
}
IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "DINOv2-base": lambda: hf.Dinov2Model(hf.Dinov2Config(image_size=224, patch_size=14)),
    "CLIP ViT-B/16": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(patch_size=16)),
    "SigLIP ViT-B/16": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig()),
    "DiT-XL, one block": lambda: plain_transformers.DiT(1, 1152, 16),
    "DiT-XL, 28 blocks": lambda: plain_transformers.DiT(28, 1152, 16),
}
OPTIMISED = "ModernBERT-base"
TOKENS = {0: "batch", 1: "sequence"}


@functools.lru_cache(1)
def built(name: str) -> nn.Module:
    """In fp32."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        return (TEXT_MODELS | IMAGE_MODELS)[name]().eval().requires_grad_(False)


def inputs_of(name: str, batch: int) -> dict[str, Tensor]:
    """1x128, or lengths from 512 down to 128. An image has 224 pixels a side, and a DiT 256 tokens."""
    if name in TEXT_MODELS:
        lengths = torch.linspace(512 if batch > 1 else 128, 128, batch, device="cuda").long()
        kept = torch.arange(int(lengths[0]), device="cuda") < lengths[:, None]
        return {
            "input_ids": torch.randint(5, 30000, kept.shape, device="cuda"),
            "attention_mask": kept.long(),
        }
    shapes = {"x": (256, 1152), "condition": (1152,)} if "DiT" in name else {"pixel_values": (3, 224, 224)}
    return {key: torch.randn(batch, *shape, device="cuda").half() for key, shape in shapes.items()}


def exported(name: str, form: str, root: Path) -> Path:
    """`form` is "unpacked", "packed" or "optimised"."""
    model, path = built(name), root / form / "model.onnx"
    options = {"pack_tokens": form == "packed", "check": False}
    if form == "optimised":
        module, example = plain_exports.Outputs(inference_copy(model, torch.float16)), inputs_of(name, 2)
        plain, axes = root / "plain.onnx", dict.fromkeys(example, TOKENS)
        torch.onnx.export(
            module, (), plain, kwargs=example, dynamic_shapes=axes, opset_version=18, verbose=False
        )
        ortops.optimize(plain, path)
    elif isinstance(model, hf.PreTrainedModel):
        export_pretrained(model, path.parent, "fp16", **options)
    else:
        example = inputs_of(name, 2)
        axes = {key: {0: "batch"} if key == "condition" else TOKENS for key in example}
        to_onnx(inference_copy(model, torch.float16), example, path, axes, **options)
    return path


def _first(result: object) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _require_close(y: Tensor, expected: Tensor, inputs: Tensors) -> None:
    similarity = torch.cosine_similarity(y.float(), expected, dim=-1)
    least = (similarity[inputs["attention_mask"].bool()] if "attention_mask" in inputs else similarity).min()
    assert least > 0.9999, least


def _ours(path: Path, inputs: Tensors, expected: Tensor) -> Run:
    session = session_of(path, cuda_graph=True)
    results = session_of(path).run(None, inputs)
    outputs = {
        entry.name: torch.zeros_like(y) for entry, y in zip(session.get_outputs(), results, strict=True)
    }
    run = bound(session, inputs, outputs)
    for _ in range(3):  # the last is a replay
        run()
    _require_close(next(iter(outputs.values())), expected, inputs)
    return run


def rows_for(name: str, root: Path) -> Iterator[Row]:
    torch.compiler.reset()
    model, cases = built(name), []
    compiled = torch.compile(inference_copy(model, torch.float16), mode="reduce-overhead", dynamic=False)
    for batch in (1, 32):
        inputs = inputs_of(name, batch)
        expected = _first(
            model(**{key: x.float() if x.is_floating_point() else x for key, x in inputs.items()})
        )
        peer = functools.partial(compiled, **inputs)
        for _ in range(3):
            _require_close(_first(peer()), expected, inputs)
        cases.append((batch, inputs, expected, peer))

    forms = ["unpacked", *["packed"] * (name in TEXT_MODELS), *["optimised"] * (name == OPTIMISED)]
    paths = {form: exported(name, form, root) for form in forms}
    for batch, inputs, expected, peer in cases:
        runs = {form: _ours(path, inputs, expected) for form, path in paths.items()}
        for form, run in runs.items():
            size = (
                f"{batch}x{inputs['input_ids'].shape[1]}, {form}" if name in TEXT_MODELS else f"batch {batch}"
            )
            peers = {"our export": runs["unpacked"]} if form == "optimised" else {"torch.compile": peer}
            yield Row(f"{name}, {size}", run, peers, "wall")


def rows() -> Iterator[Row]:
    for name in TEXT_MODELS | IMAGE_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            yield from rows_for(name, Path(folder))
