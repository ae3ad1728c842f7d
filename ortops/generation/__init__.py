"""Text generation from an export folder, without torch."""

from ortops.generation.completion import Piece
from ortops.generation.generator import Generator
from ortops.generation.statistics import Statistics

__all__ = ["Generator", "Piece", "Statistics"]
