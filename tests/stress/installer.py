"""Installs files as an export, and dies at a chosen step. Each request gets a fork, as imports are slow.

A line of input is the JSON of `install`'s arguments. A line of output is that fork's exit code.
"""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

from ortops.formats import saving


def install(source, destination, killed_at):
    """Dies before its `killed_at`-th change of a name."""
    steps = itertools.count()

    def watch(event, _arguments):
        if event in ("os.rename", "os.remove", "os.link") and next(steps) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    with saving.staged(Path(destination)) as stage:
        shutil.copytree(source, stage.model.parent, dirs_exist_ok=True)
        sys.addaudithook(watch)


if __name__ == "__main__":
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork").Process(target=install, args=json.loads(line))
        fork.start()
        fork.join()
        print(fork.exitcode, flush=True)
