"""ONNX files as people have them: small models from torch's own exporters, which know nothing of ortops."""

import torch
import transformers as hf

from tests.support import decoders

BERT = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT |= {"vocab_size": 99, "max_position_embeddings": 64}


class Outputs(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids, attention_mask):
        options = {"use_cache": False} if self.model.can_generate() else {}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **options).to_tuple()


def build(name, attention="sdpa", **changes):
    if name == "bert":
        torch.manual_seed(1)
        model = hf.BertModel(hf.BertConfig(**BERT)).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    else:
        model = decoders.build(name, **changes)
    model.set_attn_implementation(attention)
    return Outputs(model)


def tokens(batch, length):
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def export(module, path, opset, dynamo=True, **options):
    inputs, axes = tokens(2, 7), {0: "batch", 1: "sequence"}
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": dict.fromkeys(inputs, axes)}
    options |= {"input_names": list(inputs), "opset_version": opset, "verbose": False}
    torch.onnx.export(module, tuple(inputs.values()), path, dynamo=dynamo, **dynamic, **options)
    return path
