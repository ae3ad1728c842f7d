"""Prepares the process that CPU ranks are forked from, so that none of them imports or warms up again."""

import ctypes
import gc
import os
import tempfile

from tests.support.ranks import LOCAL

# Neither CUDA nor a thread outlives a fork.
os.environ.update(LOCAL, CUDA_VISIBLE_DEVICES="", ORT_DISABLE_TELEMETRY="1")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def warm_up():
    import torch
    from tqdm import tqdm

    import ortops.generator  # noqa: F401
    import tests.support.harness  # noqa: F401
    from ortops.export import export_gradients
    from tests.support import quick_exports

    quick_exports.install()
    tqdm.monitor_interval = 0  # or tracing starts its thread
    with tempfile.TemporaryDirectory() as folder:
        layer, path = torch.nn.Linear(2, 2), f"{folder}/model.onnx"
        export_gradients(layer, torch.ones(2, 2), path, loss=torch.mean, check=False, verbose=False)


# Large tensors reuse freed memory, where each would fault its pages in anew.
ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
gc.set_threshold(100_000)
warm_up()
gc.freeze()
