"""The sizes that a trace holds for. The file refuses all others."""

from ortops.export.ranges.branches import recording_branches
from ortops.export.ranges.conditions import Ranges, allows, record
from ortops.export.ranges.guard import enforce

__all__ = ["Ranges", "allows", "enforce", "record", "recording_branches"]
