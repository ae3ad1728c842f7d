"""Text generation from an export folder, without torch."""

from ortops.generation.completion import Piece
from ortops.generation.generator import Generator
from ortops.generation.statistics import Statistics
from ortops.generation.trees import DynamicTree, StaticTree

__all__ = ["DynamicTree", "Generator", "Piece", "StaticTree", "Statistics"]
