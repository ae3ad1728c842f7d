"""One of two ranks, of which one misbehaves: DEVICE SCENARIO TIMEOUT."""

import os
import signal
import sys
import time

import numpy as np
import onnxruntime as ort
import torch

import ortops
from tests.support.harness import node_model


def all_reduce_model(**place):
    return node_model("AllReduce", {"x": torch.float32}, {"y": torch.float32}, **place).SerializeToString()


def timed(action):
    """Prints the error that the action must end in, and how long it took."""
    start = time.monotonic()
    try:
        action()
    except Exception as error:
        print(f"after {time.monotonic() - start:.1f} s: {error}")
    else:
        sys.exit("no error")


def main(device, scenario, timeout):
    mesh = ortops.Mesh(tp=2)
    if scenario == "disagrees" and mesh.rank == 1:
        mesh = ortops.Mesh(dp=2)
    if scenario in ("absent", "disagrees"):
        return timed(lambda: mesh.connect(device, timeout=float(timeout)))

    torch.distributed.init_process_group("gloo")  # so that a slow start does not count against the timeout
    with mesh.connect(device, timeout=float(timeout)):
        fault, _, kind = scenario.partition("+")
        model, feed = (
            all_reduce_model(**mesh.place("tp")._asdict()),
            {"x": np.full(100_000, mesh.rank + 1, np.float32)},
        )
        if kind == "stock":
            ortops.register(options := ort.SessionOptions())
            session = ort.InferenceSession(model, options, mesh.providers, enable_fallback=0)
        else:
            session = ortops.InferenceSession(model, mesh.providers, cuda_graph=kind == "graph")
        torch.distributed.barrier()
        for _ in range(3):
            assert (session.run(None, feed)[0] == 3).all()
        torch.distributed.barrier()
        if mesh.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "dies" else time.sleep(600)

        def run():
            # ONNX Runtime's own session hears of a failure on the GPU only at its next run.
            if np.isnan(session.run(None, feed)[0]).all() and kind == "stock":
                session.run(None, feed)

        timed(run)
        timed(run)  # and it stays failed


if __name__ == "__main__":
    main(*sys.argv[1:])
