"""The sizes that a trace holds for. The file refuses all others."""

from ortops.export.traced.ranges.branches import recording_branches
from ortops.export.traced.ranges.conditions import Ranges, allows, record
from ortops.export.traced.ranges.guard import enforce
from ortops.export.traced.ranges.positions import position_limits

__all__ = ["Ranges", "allows", "enforce", "position_limits", "record", "recording_branches"]
