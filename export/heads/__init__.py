"""Draft heads for speculative decoding."""

from ortops.export.heads.eagle import EagleHead

__all__ = ["EagleHead"]
