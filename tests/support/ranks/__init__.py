"""Scripts that run as the ranks of a mesh, and in `launch` the ways to start them."""

import ctypes
import os
import runpy
import sys

# For ranks that share one machine, and its cores with other tests.
LOCAL = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "OMP_NUM_THREADS": "1",
    "ORT_INTRA_OP_NUM_THREADS": "1",
}


def run_script(module):
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    # The script's objects stay until the process ends, as they would under `python -m`.
    sys.modules["__main__"].script = runpy.run_module(module, run_name="__main__")


def be_rank(script, arguments, environment, logs):
    """The whole life of a process that `launch` starts. `logs` are the files for stdout and stderr."""
    os.environ.update(LOCAL | environment)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = [script, *arguments]
    run_script(f"{__name__}.{script}")
    ctypes.pythonapi.Py_Exit(0)  # a forked process would skip the exit handlers, where meshes close
