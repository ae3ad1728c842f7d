"""The option --device."""

import os
import re

from ortops.runtime.environment import CPU, CUDA
from ortops.runtime.session import Provider


def providers_for(device: str | None) -> list[Provider] | None:
    """Under torchrun, "cuda" is the rank's own GPU."""
    if device is None or device == "cpu":
        return [CPU] if device else None
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ValueError(f"--device is {device!r}, expected cuda, cuda:N or cpu")
    return [(CUDA, {"device_id": int(match[1] or os.environ.get("LOCAL_RANK", 0))})]
