"""Xenova/all-MiniLM-L6-v2 after `ortops optimize`, against the same file after ONNX Runtime's own optimizer.

MODEL in the environment names a local copy of its onnx/model.onnx.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import ortops
from benchmarks.driver import Row, bound
from ortops.environment import CUDA

OPTIONS = {"fp32": {}, "TF32": {"tf32": True}, "fp16": {"dtype": "fp16"}}
OPTIONS["fp16, packed"] = {"dtype": "fp16", "pack_tokens": True}
BATCHES = [(1, 32, 32), (32, 256, 64)]  # batch, the longest length and the shortest


def _session(path: str | Path, tf32: bool) -> ortops.InferenceSession:
    options = {"user_compute_stream": torch.cuda.current_stream().cuda_stream, "use_tf32": int(tf32)}
    return ortops.InferenceSession(path, [(CUDA, options)])


def rows() -> Iterator[Row]:
    source = os.environ.get("MODEL") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        theirs = optimize_model(source, opt_level=0, use_gpu=True)
        assert theirs.get_fused_operator_statistics()["Attention"] == 6
        theirs.save_model_to_file(f"{folder}/32.onnx")
        theirs.convert_float_to_float16(keep_io_types=True)
        theirs.save_model_to_file(f"{folder}/16.onnx")
        for name, options in OPTIONS.items():
            sessions = {
                "ortops": _session(ortops.optimize(source, f"{folder}/ours.onnx", **options).path, False),
                "stock ORT": _session(source, name != "fp32"),
                "ORT's optimizer": _session(
                    f"{folder}/{16 if 'dtype' in options else 32}.onnx", name != "fp32"
                ),
            }
            for batch, longest, shortest in BATCHES:
                lengths = torch.linspace(longest, shortest, batch, device="cuda").long()
                kept = torch.arange(longest, device="cuda") < lengths[:, None]
                ids = torch.randint(1000, 30000, kept.shape, device="cuda")
                inputs = {"input_ids": ids, "attention_mask": kept.long(), "token_type_ids": ids * 0}
                results = {key: torch.zeros(batch, longest, 384, device="cuda") for key in sessions}
                runs = {
                    key: bound(sessions[key], inputs, {"last_hidden_state": y}) for key, y in results.items()
                }
                for run in runs.values():
                    run()
                for y in results.values():
                    assert torch.cosine_similarity(y[kept], results["stock ORT"][kept], dim=1).min() > 0.999
                yield Row(f"{batch}x{longest}, {name}", runs.pop("ortops"), runs, "wall")
