"""Files of each format version, and their results. Later releases must open them, so none is ever rewritten.

`python -m tests.support.released` writes those of the current version that are missing. Each version's own
code wrote its files, and gave their results. A folder's name is its model's family, and then its options.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import ortops
from ortops import _C, formats
from ortops.runtime import arrays
from ortops.runtime.environment import CPU
from tests.support.nodes.examples import example

DATA = Path(__file__).parents[1] / "data"
FOLDER = DATA / "format1"
NAMES = {
    1: [
        *("nodes.onnx", "nodes-without-bodies.onnx", "layer.onnx", "gradients.onnx", "bert", "bert-int8"),
        *("llama-draft", "llama-int8", "t5", "whisper", "gpt2", "bloom", "gemma2", "qwen3-eagle1"),
        *("qwen2-fp16", "mistral-fp8", "llama-eagle3-tp2"),
        *("qwen3-unfused", "gemma2-eagle3-unfused", "t5-unfused"),
    ],
    2: ["nodes.onnx", "qwen3-eagle3-penalties", "t5", "gemma2-unfused"],
}
STORED = [f"format{version}/{name}" for version, names in NAMES.items() for name in names]
FOLDERS_THAT_GENERATE = [name for name in STORED if not name.endswith(".onnx") and "bert" not in name]

PROMPTS = [[5, 9, 23, 7, 61, 14], [88, 3, 40]]
LONG_PROMPT = [3 + index * index % 89 for index in range(124)]  # its continuation passes slot 128
_WITHOUT_LONG_PROMPT = {FOLDER / name for name in ("llama-draft", "llama-int8", "t5")}


def kept_for(name):
    """A file's inputs, and its results."""
    with np.load((DATA / name).with_suffix(".npz")) as kept:
        return [
            {n.removeprefix(side): kept[n] for n in kept if n.startswith(side)} for side in ("in:", "out:")
        ]


def generated(generator, long_prompt):
    def tokens(prompts, **options):
        return np.array(generator.generate(prompts, max_new_tokens=8, eos_token_ids=[], **options))

    if generator.takes_audio:
        features = list(
            np.sin(np.arange(2 * 8 * 40, dtype=np.float64) ** 1.5).astype(np.float32).reshape(2, 8, 40)
        )
        return {
            "tokens": tokens(features),
            "translated": tokens(features, language="de", task="translate"),
            "logits": np.concatenate(generator.logits(features, decoder_prompts=PROMPTS)),
        }
    found = {"tokens": tokens(PROMPTS), "logits": np.concatenate(generator.logits(PROMPTS))}
    if long_prompt:
        found["long tokens"] = tokens([LONG_PROMPT, PROMPTS[1]])
        found["long logits"] = generator.logits([LONG_PROMPT + PROMPTS[0]])[0][-4:]
    return found


def results_of(path, provider, feed, kernels=True):
    """What is kept of a model, by name. `feed` is None for a folder that generates."""
    if feed is None:
        return generated(
            ortops.Generator(path, [provider], kernels=kernels), path not in _WITHOUT_LONG_PROMPT
        )
    session = ortops.InferenceSession(path, [provider], kernels=kernels)
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feed), strict=True))


def _write_nodes(path, ops):
    """For each op, the small fp32 node with the most inputs. PagedAttention's cross form has fewer."""
    examples = {op: [example(op, seed, small=True) for seed in range(0, 90, 3)] for op in ops}
    examples["PagedAttention.cross"] = [
        n for n in examples["PagedAttention"] if "value_cache" not in n.inputs
    ]
    graph, feed = helper.make_graph([], path.stem, [], []), {}
    for op, nodes in examples.items():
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

    from ortops.export import EagleHead, export_pretrained
    from tests.support import decoders

    if path.name == "nodes.onnx":
        return _write_nodes(path, _CHANGED_OPS)
    family, *kinds = path.name.split("-")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "max_position_embeddings": 160}
    if family == "t5":
        sizes = {"d_model": 16, "d_ff": 16, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 2}
    model = decoders.build(family, **sizes)
    if "penalties" in kinds:
        model.generation_config.update(**_SAVED)
    torch.manual_seed(0)
    draft = EagleHead.for_model(model) if "eagle3" in kinds else None
    export_pretrained(model, path, fused="unfused" not in kinds, draft=draft)
    return None


_CHANGED_OPS = [
    "PagedAttention",
    "AdjustLogits",
    "TokenLogProbs",
    "SampleTokens",
    "EagleMove",
]  # by version 2
_SAVED = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words_ids": [[7], [9, 23]]}
_SAVED |= {"min_new_tokens": 3, "do_sample": True, "temperature": 0.7}

if __name__ == "__main__":
    folder = DATA / f"format{formats.VERSION}"
    folder.mkdir(exist_ok=True)
    for path in (folder / name for name in NAMES[formats.VERSION] if not (folder / name).exists()):
        feed = _write(path)
        kept = {f"in:{name}": x for name, x in (feed or {}).items()}
        kept |= {f"out:{name}": y for name, y in results_of(path, CPU, feed).items()}
        np.savez_compressed(path.with_suffix(".npz"), **kept)
