"""Xenova/all-MiniLM-L6-v2 after `ortops optimize`, against the same file after ONNX Runtime's own optimizer.

MODEL in the environment names a local copy of its onnx/model.onnx.
"""

import os
import tempfile
from collections.abc import Iterator

import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import ortops
from benchmarks.driver import Row, bound, session_of
from benchmarks.encoder import padded_batch

OPTIONS = {"fp32": {}, "TF32": {"tf32": True}, "fp16": {"dtype": "fp16"}}
OPTIONS["fp16, packed"] = {"dtype": "fp16", "pack_tokens": True}
BATCHES = [(1, 32, 32), (32, 256, 64)]  # batch, the longest length and the shortest


def rows() -> Iterator[Row]:
    source = os.environ.get("MODEL") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        theirs = optimize_model(source, opt_level=0, use_gpu=True)
        assert theirs.get_fused_operator_statistics()["Attention"] == 6
        theirs.save_model_to_file(f"{folder}/32.onnx")
        theirs.convert_float_to_float16(keep_io_types=True)
        theirs.save_model_to_file(f"{folder}/16.onnx")
        for name, options in OPTIONS.items():
            tf32, bits = name != "fp32", 16 if "dtype" in options else 32
            sessions = {
                "ortops": session_of(ortops.optimize(source, f"{folder}/ours.onnx", **options).path),
                "stock ORT": session_of(source, tf32=tf32),
                "ORT's optimizer": session_of(f"{folder}/{bits}.onnx", tf32=tf32),
            }
            for batch, longest, shortest in BATCHES:
                inputs, kept = padded_batch(batch, longest, shortest)
                results = {key: torch.zeros(batch, longest, 384, device="cuda") for key in sessions}
                runs = {
                    key: bound(sessions[key], inputs, {"last_hidden_state": y}) for key, y in results.items()
                }
                for run in runs.values():
                    run()
                for y in results.values():
                    assert torch.cosine_similarity(y[kept], results["stock ORT"][kept], dim=1).min() > 0.999
                yield Row(f"{batch}x{longest}, {name}", runs.pop("ortops"), runs, "wall")
