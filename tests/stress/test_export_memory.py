"""An export and its check need host memory for a few layers of a checkpoint, and not for all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from tests.support.decoders import LLAMA

SIZES = {"hidden_size": 256, "moe_intermediate_size": 512, "num_experts": 8, "num_experts_per_tok": 2}
SIZES |= {"max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("device", "layers"), [("cpu", 32), pytest.param("cuda", 120, marks=pytest.mark.gpu)]
)
def test_a_mixture_of_experts_that_is_cast_and_checked(tmp_path, device, layers):
    for name, count in (("one", 1), ("all", layers)):
        config = hf.Qwen3MoeConfig(**LLAMA | SIZES | {"num_hidden_layers": count})
        model = hf.AutoModelForCausalLM.from_config(config).bfloat16()
        model.save_pretrained(tmp_path / name, max_shard_size="50MB")
    size = sum(x.nbytes for x in model.parameters())
    options = json.dumps({"dtype": "fp32" if device == "cpu" else "fp16"})
    printed = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.support.export_memory",
            *(tmp_path / x for x in ("one", "all", "out")),
            options,
        ],
        env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    rise = json.loads(printed)
    # Most of it is the graph's function bodies, which do not grow with the weights.
    assert rise["RssAnon"] < size / 2, rise
