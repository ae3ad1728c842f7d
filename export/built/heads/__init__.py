"""Draft heads for speculative decoding."""

from ortops.export.built.heads.eagle import EagleHead

__all__ = ["EagleHead"]
