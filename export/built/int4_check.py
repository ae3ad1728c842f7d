"""What the check of a decoder that was rounded to 4 bits needs, beside that of a float one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.built.description import Decoder
from ortops.export.quantization.samples import Inputs
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity
from ortops.export.verify.decoder import Case, eager_copy


def loss_in_floats(model: Any, cases: Sequence[Case], held_out: Sequence[Inputs]) -> float:
    """Of the model as it was, summed over the cases that were made from `held_out`."""
    eager, total = eager_copy(model), 0.0
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    for case, sample in zip((case for case in cases if case.has_loss), held_out, strict=False):
        inputs = {
            key: x.to(eager.device, eager.dtype if x.is_floating_point() else None)
            for key, x in (sample | {name: torch.tensor(case.prompts)}).items()
        }
        logits = parity.run_eager(eager, Example((), inputs)).logits[0]
        total += float(F.cross_entropy(logits[:-1], inputs[name][0, 1:], reduction="sum"))
    return total


def read_encoder_file(
    eager: Any, model: Any, decoder: Decoder, run_encoder: parity.Runner, dtype: torch.dtype
) -> None:
    """Gives the cross attention of `eager`, a copy of `model`, the keys and values of the encoder's file."""
    names, results = {module: name for name, module in model.named_modules()}, dict[Any, Tensor]()
    layers = [
        [eager.get_submodule(names[module]) for module in layer.cross.kv.modules]
        for layer in decoder.layers
        if layer.cross
    ]

    def encode(_: Any, args: Any, given: dict[str, Any]) -> None:
        inputs = {name: given[name] for name in (model.main_input_name, "attention_mask") if name in given}
        inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        for modules, joined in zip(layers, run_encoder(Example((), inputs)), strict=True):
            results.update(zip(modules, joined.chunk(2, -1), strict=True))

    eager.register_forward_pre_hook(encode, with_kwargs=True)
    for module in (module for modules in layers for module in modules):
        module.register_forward_hook(lambda module, _, own: results[module].to(own))
