"""Exports a checkpoint in a process of its own, and prints how far that raised the memory, in bytes.

python -m tests.support.export_memory WARM_UP CHECKPOINT FOLDER OPTIONS_AS_JSON
"""

import json
import re
import sys
import threading
from pathlib import Path

from ortops.export import export_pretrained
from ortops.export.verify import eager

KINDS = ("RssAnon", "RssFile")


def resident():
    status = Path("/proc/self/status").read_text()
    return {kind: 1024 * int(re.search(rf"{kind}:\s+(\d+)", status)[1]) for kind in KINDS}


def peak_rise(work):
    """The kernel keeps no peak of anonymous memory alone, so this samples it."""
    before, peak, done = resident(), resident(), threading.Event()

    def sample():
        while not done.wait(0.002):
            peak.update({kind: max(peak[kind], size) for kind, size in resident().items()})

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return {kind: peak[kind] - before[kind] for kind in KINDS}


def main():
    warm_up, checkpoint, folder, options = sys.argv[1:]
    options = json.loads(options) | {"verbose": False}
    eager._LARGE_MODEL = 0  # so that both take a large model's way through a GPU
    export_pretrained(warm_up, folder, **options)  # for the imports, and the libraries of a GPU
    print(json.dumps(peak_rise(lambda: export_pretrained(checkpoint, folder, **options))))


if __name__ == "__main__":
    main()
