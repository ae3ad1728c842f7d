"""Starts the ranks of a mesh. On a GPU they share one card, which is good for correctness only."""

import atexit
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from multiprocessing import connection, forkserver
from pathlib import Path

import pytest
from torch import distributed

from tests.support.ranks import LOCAL, be_rank

ROOT = Path(__file__).parents[3]
RANK_DEVICES = {"cpu": "cpu", "cuda": "cuda:0"}
_TIMEOUT = 900

multiprocessing.set_forkserver_preload(["tests.support.ranks.preload"])
atexit.register(forkserver._forkserver._stop)  # waits for it, so that `time` counts the ranks too


def _fail(log):
    """The ranks' own errors first, as a summary shows only the start."""
    errors = re.findall(r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
    pytest.fail("\n".join([*errors, log[-9000:]]), pytrace=False)


def torchrun(count, module, *arguments):
    """As a user starts ranks. Each of them imports everything, so this is slow."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={count}", "-m", "tests.support.ranks", module, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | LOCAL, capture_output=True, text=True, timeout=_TIMEOUT
    )
    if done.returncode:
        _fail(done.stderr)
    return done


class Rank:
    """A process that runs one of this package's scripts, which gets the device as its first argument."""

    def __init__(self, script, device, arguments, environment, logs):
        self._logs = logs
        for path in logs:
            path.touch()
        # CUDA does not work in the fork of a process that has so much as counted the GPUs.
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        arguments = [RANK_DEVICES[device], *map(str, arguments)]
        self.process = context.Process(target=be_rank, args=(script, arguments, environment, logs))
        self.process.start()

    def output(self, timeout=_TIMEOUT):
        """What it has printed, once it has ended well."""
        self.process.join(timeout)
        output, log = (path.read_text() for path in self._logs)
        if self.process.exitcode != 0:
            _fail(f"{log}\nThe exit code is {self.process.exitcode}.")
        return output


@contextmanager
def started(ranks, count, port, script, device, *arguments, **environment):
    """Gives these of `count` ranks by their numbers, and ends those that are left at the end."""
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        running = {}
        for rank in ranks:
            own = environment | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            logs = [Path(folder, f"{rank}.{stream}") for stream in ("out", "err")]
            running[rank] = Rank(script, device, arguments, own, logs)
            stack.callback(running[rank].process.join)
            stack.callback(running[rank].process.kill)
        yield running


def run_ranks(count, script, device, *arguments):
    """Gives what each rank has printed. As under torchrun, they meet at the launcher's store."""
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with started(
        range(count), count, store.port, script, device, *arguments, TORCHELASTIC_USE_AGENT_STORE="True"
    ) as ranks:
        waiting = {rank.process.sentinel: rank for rank in ranks.values()}
        while waiting and (ended := connection.wait(list(waiting), _TIMEOUT)):
            waiting.pop(ended[0]).output()  # the first to fail has the cause
        return [rank.output(timeout=0) for rank in ranks.values()]
