"""Files of format version 1, and their results. Later releases must open them, so none is ever rewritten.

`python -m tests.support.released` writes those that are missing.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import ortops
from ortops import _C
from ortops.runtime import arrays
from ortops.runtime.environment import CPU
from tests.support.nodes.examples import OPS, example
from tests.support.nodes.node import register_lone_group

FOLDER = Path(__file__).parents[1] / "data" / "format1"
PROMPTS = [[5, 9, 23, 7, 61, 14], [88, 3, 40]]


def results_of(path, provider, feed, kernels=True):
    """What is kept of a model, by name. `feed` is None for a folder that generates."""
    if feed is None:
        generator = ortops.Generator(path, [provider], kernels=kernels)
        tokens = generator.generate(PROMPTS, max_new_tokens=8, eos_token_ids=[])
        return {"tokens": np.array(tokens), "logits": np.concatenate(generator.logits(PROMPTS))}
    session = ortops.InferenceSession(path, [provider], kernels=kernels)
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feed), strict=True))


def _write_nodes(path, ops):
    """For each op, the small fp32 node with the most inputs."""

    def is_plain(node):
        numbers = [arrays.onnx_type(x.dtype) for x in node.inputs.values()]
        has_body = not node.attributes.get("dropout") and node.attributes.get("top_k_sampling", True)
        return has_body and onnx.TensorProto.FLOAT8E4M3FN not in numbers and "row_count" not in node.inputs

    graph, feed = helper.make_graph([], path.stem, [], []), {}
    for op in ops:
        nodes = filter(is_plain, (example(op, seed, small=True) for seed in range(0, 90, 3)))
        node = max(nodes, key=lambda node: len(node.inputs))
        graph.node.append(node.proto(f"{op}."))
        for name, x in node.inputs.items():
            feed[f"{op}.{name}"] = x
            graph.input.append(
                helper.make_tensor_value_info(f"{op}.{name}", arrays.onnx_type(x.dtype), x.shape)
            )
        graph.output.extend(
            helper.make_tensor_value_info(f"{op}.out.{n}", *y) for n, y in node.plan().items()
        )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_C.DOMAIN, 1)]
    onnx.save(ortops.attach_bodies(helper.make_model(graph, ir_version=10, opset_imports=opsets)), path)
    return feed


def _write(path):
    """Gives the inputs."""
    import torch

    from ortops.export import EagleHead, export_gradients, export_pretrained, to_onnx
    from tests.support import decoders, plain_exports

    torch.manual_seed(0)
    needs_library = [op for op in OPS if op.endswith(("Grad", "AllReduce"))]
    tokens = plain_exports.tokens(3, 9)
    if path.stem in ("nodes", "nodes-without-bodies"):
        return _write_nodes(path, [op for op in OPS if (op in needs_library) == (path.stem != "nodes")])
    if path.stem.startswith("bert"):
        calibration = {"quantize": "int8", "calibration": [tokens] * 2} if "int8" in path.stem else {}
        export_pretrained(plain_exports.build("bert").model, path, pack_tokens=True, **calibration)
        return {name: x.numpy() for name, x in (tokens | {"token_type_ids": tokens["input_ids"] % 2}).items()}
    if path.suffix == ".onnx":
        layer, x = (
            torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True),
            torch.randn(2, 5, 16),
        )
        axes = ({0: "batch", 1: "sequence"},)
        if path.stem == "gradients":
            export_gradients(layer, x, path, axes, loss=lambda y: (y * y.roll(1, -1)).mean())
        else:
            to_onnx(layer, x, path, axes, external_data=True)
        return {"src": torch.randn(3, 4, 16).numpy()}
    family, _, kind = path.name.partition("-")
    model = decoders.build(
        family, **{"hidden_size": 32, "intermediate_size": 32} if family == "llama" else {}
    )
    options = {"draft": EagleHead.for_model(model)} if kind == "draft" else {}
    if kind == "int8":
        options = {"quantize": kind, "calibration": [{"input_ids": tokens["input_ids"]}] * 2}
    export_pretrained(model, path, **options)
    return None


NAMES = ["nodes.onnx", "nodes-without-bodies.onnx", "layer.onnx", "gradients.onnx", "bert", "bert-int8"]
NAMES += ["llama-draft", "llama-int8", "t5"]

if __name__ == "__main__":
    register_lone_group("cpu")
    FOLDER.mkdir(exist_ok=True)
    for path in (FOLDER / name for name in NAMES if not (FOLDER / name).exists()):
        feed = _write(path)
        kept = {f"in:{name}": x for name, x in (feed or {}).items()}
        kept |= {f"out:{name}": y for name, y in results_of(path, CPU, feed).items()}
        np.savez_compressed(path.with_suffix(".npz"), **kept)
