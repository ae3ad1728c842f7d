"""The process that holds the model: python -m ortops.server.worker SOCKET

In one process, a step's planning and its hundreds of writes to clients would take turns at the GIL, while
the GPU waits.
"""

import gc
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from ortops import formats
from ortops.encoder import Encoder
from ortops.generator import Generator
from ortops.server import wire
from ortops.server.encoder_jobs import EncoderJobs
from ortops.server.generator_jobs import GeneratorJobs
from ortops.server.jobs import Jobs, Link

_SWITCH_SECONDS = 5e-4  # the longest that the engine waits for a thread that reads a prompt
_ENCODER_OPTIONS = {"providers", "cuda_graph", "batch_tokens"}


def _leave_signals_to_the_server() -> None:
    """A terminal, systemd and torchrun signal every process, and running requests are to finish."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _open(folder: Path, options: dict[str, Any], link: Link | None) -> Jobs:
    folder = formats.whole_export(folder)
    is_encoder = "generation" not in formats.required_manifest(folder)
    for name in options:
        if name not in _ENCODER_OPTIONS if is_encoder else name == "batch_tokens":
            raise ValueError(f"{name} does not apply to {'an encoder' if is_encoder else 'a decoder'}")
    if is_encoder:
        jobs: Jobs = EncoderJobs(Encoder(folder, **options), link)
    else:
        jobs = GeneratorJobs(Generator(folder, **options), link)
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1 and not jobs.mesh:
        raise ValueError(f"{folder} is not sharded, and torchrun started {ranks} ranks: export with --tp")
    jobs.probe()
    gc.freeze()  # a full collection of what is loaded by now would stall every request
    sys.setswitchinterval(_SWITCH_SECONDS)
    return jobs


def follow(folder: Path, options: dict[str, Any]) -> None:
    """For each rank of a sharded folder but the first. It returns when the server ends."""
    jobs = _open(folder, options, None)
    _leave_signals_to_the_server()
    jobs.run()


def main() -> None:
    _leave_signals_to_the_server()
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    try:
        folder, options = link.read()
        jobs = _open(folder, options, link)
        link.send(jobs.facts())
    except Exception as error:
        link.send(wire.Failure(500, str(error) or repr(error)))
        sys.exit(1)
    try:
        jobs.run()
    except Exception as error:
        link.die(error)


if __name__ == "__main__":
    main()
