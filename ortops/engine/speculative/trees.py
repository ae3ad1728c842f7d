"""The shapes of the trees in which a draft head proposes tokens."""

import heapq
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ortops.arguments import require_integer
from ortops.engine.device import Device
from ortops.engine.single_ops import SingleOps
from ortops.runtime.arrays import Buffer
from ortops.runtime.environment import CPU

MAX_NODES = 256  # the columns of an ancestor mask
_MAX_WIDTH = 32
_DEPTH, _WIDTH, _LEAST_NODES = 5, 8, 4
_LARGE_MODEL_BYTES = 1 << 30

Paths = Sequence[Sequence[int]]


@dataclass(frozen=True)
class _Size:
    nodes: int | None = None  # with the root
    depth: int | None = None  # drafts on the longest path

    def __post_init__(self) -> None:
        limits = {"nodes": (2, MAX_NODES), "depth": (1, MAX_NODES - 1), "width": (1, _MAX_WIDTH)}
        for name in (field.name for field in fields(self)):
            if (value := getattr(self, name)) is not None:
                require_integer(name, value, *limits[name])


@dataclass(frozen=True)
class StaticTree(_Size):
    """One shape for all rounds, with more children for the nodes that are more often right."""


@dataclass(frozen=True)
class DynamicTree(_Size):
    """Each round's likeliest paths. At each layer, the best `width` nodes propose `width` tokens each."""

    width: int | None = None


class Shape(NamedTuple):
    """What fixes the sizes of a round's tensors."""

    nodes: int
    depth: int
    width: int  # the nodes of a layer that the draft head reads
    is_dynamic: bool

    @property
    def spare_slots(self) -> int:
        """What a round may write, from its root's slot on."""
        return max(self.nodes, self.depth * (self.width + 1) + 1)


class Tree(NamedTuple):
    shape: Shape
    paths: Any  # int32 [nodes, depth + 1]; all padding for a dynamic tree


def _likeliest_paths(nodes: int, depth: int, vocabulary: int) -> Paths:
    """For a draft head whose k-th choice is right 65%, 14%, 6%, ... of the time."""

    def entry(choices: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        return -float(np.prod([0.65 * (k + 1) ** -2.2 for k in choices])), choices

    chosen, frontier = [tuple[int, ...]()], [entry((0,))]
    while frontier and len(chosen) < nodes:
        chosen.append(choices := heapq.heappop(frontier)[1])
        if choices[-1] + 1 < vocabulary:
            heapq.heappush(frontier, entry((*choices[:-1], choices[-1] + 1)))
        if len(choices) < depth:
            heapq.heappush(frontier, entry((*choices, 0)))
    ids = {choices: node for node, choices in enumerate(sorted(chosen, key=lambda x: (len(x), x)))}
    return [[ids[choices[:end]] for end in range(len(choices) + 1)] for choices in ids]


def _is_nested(value: object, levels: int) -> bool:
    if levels == 0:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return isinstance(value, list | tuple) and all(_is_nested(entry, levels - 1) for entry in value)


def _padded(trees: Sequence[Paths]) -> Any:
    paths = [path for tree in trees for path in tree]
    ids = [node for path in paths for node in path]
    if wrong := [node for node in ids if not -1 <= node < MAX_NODES]:
        raise ValueError(f"tree has the node {wrong[0]}, expected ids from 0 to {MAX_NODES - 1}")
    nodes, columns = max([max(ids, default=0) + 1, *map(len, trees)]), max([1, *map(len, paths)])
    if max(nodes, columns) > MAX_NODES:
        raise ValueError(f"tree has more than {MAX_NODES} paths, or a path of more than {MAX_NODES} ids")
    padded = np.full((len(trees), nodes, columns), -1, np.int32)
    for request, tree in enumerate(trees):
        for row, path in enumerate(tree):
            padded[request, row, : len(path)] = path
    return padded


def _require_sound(paths: Any) -> None:
    """The CPU kernels name a tree's fault, where the GPU's cannot."""
    ids, lengths = paths[..., 0], np.zeros(len(paths), np.int32)
    given = {"paths": paths, "input_ids": ids, "target_ids": ids, "lengths": lengths}
    ops = SingleOps(Device([CPU]), kernels=True)
    try:
        ops("EagleAccept", {name: Buffer.of(values) for name, values in given.items()}).queue()
    except ValueError as error:
        raise ValueError(f"tree is malformed: {str(error).removeprefix('EagleAccept: ')}") from None


def _fixed(given: Any, batch: int, vocabulary: int) -> list[Tree]:
    given = given.tolist() if hasattr(given, "tolist") else given
    is_shared = _is_nested(given, 2)
    if not is_shared and not _is_nested(given, 3):
        raise ValueError(
            f"tree is {given!r}, expected a DynamicTree, a StaticTree, paths such as [[0, 1, 3], [0, 2]], "
            "or such paths for each prompt"
        )
    if not is_shared and len(given) != batch:
        raise ValueError(f"tree has paths for {len(given)} prompts, and there are {batch}")
    paths = _padded([given] if is_shared else given)
    _require_sound(paths)
    depth, width = int((paths >= 0).sum(2).max()) - 1, 1
    for number, tree in enumerate(paths, 1):
        if tree.max() < 1:
            raise ValueError(f"tree has no node but the root, for prompt {number}")
        for layer in range(depth):
            edges = np.unique(tree[tree[:, layer + 1] >= 0, layer : layer + 2], axis=0)
            children = np.bincount(edges[:, 0], minlength=1)
            if children.max() > vocabulary:
                raise ValueError(
                    f"tree has a node with more children than the draft head's {vocabulary} tokens"
                )
            width = max(width, int(np.count_nonzero(children)))
    shape = Shape(paths.shape[1], depth, width, is_dynamic=False)
    return [Tree(shape, tree[:, : depth + 1]) for tree in paths] * (batch if is_shared else 1)


def usual_nodes(batch: int, weight_bytes: int, on_gpu: bool) -> int:
    """Nodes are nearly free only while a step waits for its weights."""
    most = _LEAST_NODES if not on_gpu else 32 if weight_bytes >= _LARGE_MODEL_BYTES else 8
    return min(max(4 * most // max(batch, 1), _LEAST_NODES), most)


def plan_trees(tree: Any, batch: int, vocabulary: int, default_nodes: int) -> list[Tree]:
    tree = DynamicTree() if tree is None else tree
    if isinstance(tree, _Size):
        nodes = int(tree.nodes or max(default_nodes, (tree.depth or 0) + 1))
        depth = int(min(tree.depth or min(_DEPTH, nodes.bit_length()), nodes - 1))
    if isinstance(tree, DynamicTree):
        width = int(min(tree.width or min(_WIDTH, max(nodes // 4, 2)), vocabulary))
        trees = [Tree(Shape(nodes, depth, width, True), np.full((nodes, depth + 1), -1))] * batch
    else:
        paths = _likeliest_paths(nodes, depth, vocabulary) if isinstance(tree, StaticTree) else tree
        trees = _fixed(paths, batch, vocabulary)
    if trees and ((shape := trees[0].shape).depth - 1) * shape.width > MAX_NODES:
        raise ValueError(
            f"tree is too large: the draft head would read {shape.width} nodes in each of "
            f"{shape.depth - 1} layers, and it can read {MAX_NODES} in all"
        )
    return trees
