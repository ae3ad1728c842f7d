"""The ops around EagleDraft, in all of their forms."""

import functools
import math
import random

import pytest
import torch

import ortops
from ortops import _C
from ortops.export import functional, reference
from tests.support import cases, memo
from tests.support.harness import (
    each_backend,
    each_device,
    each_float,
    node_model,
    open_session,
    run_stock,
    unaligned,
)
from tests.support.runners import OpRunner

TREE = [[0, 1, 3, 6], [0, 1, 4], [0, 2, 5]]
DRAFTS = [11, 12, 13, 14, 15, 16]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def paths_of(trees, nodes, depth):
    paths = cases.eagle_inputs(torch.empty(0), trees, nodes)["paths"]
    return torch.nn.functional.pad(paths, (0, depth - paths.shape[2]), value=-1)


def op_type(op):
    return op.title().replace("_", "")


shared_runner = functools.cache(OpRunner)


@memo.by_content
def expected_of(op, inputs, **attributes):
    return cases.as_list(getattr(reference, op)(**inputs, **attributes))


def checked(backend, op, inputs, **attributes):
    """The op's results, which are the reference's."""
    expected = expected_of(op, inputs, **attributes)
    actual = shared_runner(backend, op, **attributes)(inputs)
    tolerance = 1e-5 if op == "eagle_expand" else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return actual


def lists(tensors):
    return [x.tolist() for x in tensors]


def random_batches(depth=4):
    """With empty trees, unused ids and idle requests."""
    pick = random.Random(0)
    for batch, nodes in [(1, 2), (1, 32), (5, 12), (3, 256), (70, 7), (2, 1), (0, 4)]:
        trees = [cases.random_tree(pick, nodes, depth) if pick.random() < 0.9 else [] for _ in range(batch)]
        yield {
            "paths": paths_of(trees, nodes, depth),
            "draft_ids": torch.randint(-1, 9, (batch, nodes - 1)).int(),
            "lengths": ints([pick.choice([-1, 0, 3, 18, 19, 70]) for _ in trees]),
        }


@each_backend
def test_speculative_round_by_hand(backend):
    tree = {"paths": paths_of([TREE], 7, 4), "draft_ids": ints([DRAFTS]), "lengths": ints([20])}
    ids, positions, cache_lengths, ancestors, hidden_rows, logit_rows = lists(
        checked(backend, "eagle_prepare", tree, layer=2, width=2)
    )
    assert (ids, positions, cache_lengths) == ([[13, -1]], [[21, -1]], [22])
    assert (ancestors, hidden_rows, logit_rows) == ([[[1, 0, 1, 0], [0, 0, 0, 0]]], [[0, -1]], [0, -1])

    extras = {"roots": ints([10]), "uniform": torch.tensor([[0.5, 0.25, 0.125, 0.75]])}
    ids, positions, ancestors, uniform = checked(backend, "eagle_flatten", tree | extras, max_length=23)
    assert lists([ids, positions]) == [[[10, 11, 12, 13, 14, 15, -1]], [[20, 21, 21, 22, 22, 22, -1]]]
    assert ancestors[0, 6].tolist() == [1, 1, 0, 1, 0, 0, 1]
    assert uniform.tolist() == [0.5, 0.25, 0.25, 0.125, 0.125, 0.125, 0.75]

    # Node 6 is padding, and node 3 follows its parent only.
    del tree["draft_ids"]
    verdict = {"input_ids": ids, "target_ids": ints([[12, 13, 15, -1, 1, 99, 2]])}
    tokens, nodes, *others = checked(backend, "eagle_accept", tree | verdict)
    assert lists([tokens, nodes]) == [[[12, 15, 99, -1]], [[0, 2, 5, -1]]]
    assert lists(others) == [[[20, 21, 22, -1]], [[0, 2, 5, -1]], [2], [23]]

    cache = {"cache": torch.arange(27.0).view(1, 27, 1, 1), "lengths": tree["lengths"], "nodes": nodes}
    (moved,) = checked(backend, "eagle_move", cache)
    assert moved.flatten().tolist() == [*range(21), 22, 25, 23, 24, 25, 26]


@each_backend
@pytest.mark.parametrize("dynamic", [False, True])
def test_speculative_prepare(backend, dynamic):
    for inputs in random_batches():
        if dynamic:
            scores = -torch.randint(4, inputs["draft_ids"].shape).float()
            inputs["scores"] = scores.masked_fill(torch.rand(scores.shape) < 0.1, math.nan)
        else:
            inputs["token_map"] = torch.randperm(9).int() + 100
        for layer in (1, 2, 3):
            checked(backend, "eagle_prepare", inputs, layer=layer, width=3 if dynamic else 50)


@each_backend
def test_speculative_flatten_and_accept(backend):
    for inputs in random_batches():
        batch, nodes, depth = inputs["paths"].shape
        inputs["roots"] = torch.randint(3, (batch,)).int()
        checked(backend, "eagle_flatten", inputs)
        inputs |= {"uniform": torch.rand(batch, depth), "token_map": torch.randint(2, (9,)).int()}
        ids, *_ = checked(backend, "eagle_flatten", inputs, max_length=20)
        for least in (-1, 0, 0):  # with two tokens, siblings repeat them, and several paths are sound
            verdict = {"input_ids": ids, "target_ids": torch.randint(least, 2, (batch, nodes)).int()}
            checked(backend, "eagle_accept", {name: inputs[name] for name in ("paths", "lengths")} | verdict)


def blank_tree(batch, nodes, depth):
    """Layer 0 ignores these values."""
    return {
        "paths": torch.randint(-9, 99, (batch, nodes, depth)).int(),
        "draft_ids": torch.randint(99, (batch, nodes - 1)).int(),
        "scores": torch.full((batch, nodes - 1), math.nan),
    }


def grow(backend, tree, layer, width, logits):
    grown = checked(backend, "eagle_expand", tree | {"logits": logits}, layer=layer, width=width)
    return dict(zip(tree, grown, strict=True))


@each_backend
@each_float
def test_speculative_expand_layer_by_layer(backend, dtype):
    for batch, nodes, width, vocabulary in [
        (1, 32, 8, 1001),
        (3, 5, 8, 20),
        (2, 256, 32, 40),
        (1, 9, 2, 140_003),
        (2, 1, 2, 9),
        (0, 4, 2, 9),
    ]:
        torch.manual_seed(2)  # no scores are so close that rounding would order them
        tree = blank_tree(batch, nodes, 4)
        for layer in range(3):
            logits = (4 * torch.randn(batch * (width if layer else 1), vocabulary)).to(dtype)
            tree = grow(backend, tree, layer, width, logits)


@each_backend
def test_speculative_expand_keeps_the_likeliest_paths(backend):
    tree = grow(backend, blank_tree(1, 5, 3), 0, 2, torch.tensor([[0.1, 0.6, 0.3]]).log())
    tree = grow(backend, tree, 1, 2, torch.tensor([[0.25, 0.05, 0.7], [0.9, 0.06, 0.04]]).log())
    assert tree["paths"].tolist() == [[[0, -1, -1], [0, 1, -1], [0, 2, -1], [0, 1, 3], [0, 2, 4]]]
    assert tree["draft_ids"].tolist() == [[1, 2, 2, 0]]
    torch.testing.assert_close(tree["scores"].exp(), torch.tensor([[0.6, 0.3, 0.42, 0.27]]))


@each_backend
def test_speculative_expand_makes_a_tree_of_ties_and_of_logits_that_are_not_finite(backend):
    nan, inf = math.nan, math.inf
    rows = torch.tensor(
        [[0, 0, 0, 0], [nan] * 4, [-inf] * 4, [1, inf, 2, inf], [nan, 1, -inf, nan], [0, 200, 0, 0]]
    )
    tree = blank_tree(6, 7, 4)
    for layer in range(3):
        tree = grow(backend, tree, layer, 3, rows.repeat_interleave(3 if layer else 1, 0))


@each_backend
@each_float
def test_speculative_move(backend, dtype):
    for shape in [(3, 40, 2, 16), (2, 3, 3, 40, 1, 3), (5, 3, 40, 8, 128), (0, 3, 40, 1, 8)]:
        nodes = ints([[0, 1, 3, 4, 5, 9, 20, 21, 29], [1, 2, *[-1] * 7], [0, 5, 6, *[-1] * 6]])
        inputs = {"cache": torch.randn(shape).to(dtype), "lengths": ints([10, 0, -1]), "nodes": nodes}
        checked(backend, "eagle_move", inputs)


@each_backend
@each_float
def test_speculative_move_through_a_block_table(backend, dtype):
    nodes = ints([[0, 1, 3, 4, 5, 9, 20, 21, 29], [1, 2, *[-1] * 7], [0, 5, 6, *[-1] * 6], [0, 1, *[-1] * 7]])
    for layers, block_size, head in [
        ((), 16, (2, 16)),
        ((2, 3), 5, (1, 3)),
        ((2,), 128, (2, 64)),
        ((), 1, (1, 8)),
    ]:
        lengths, width = ints([2 * block_size - 2, 0, -1, 7]), 2 + 30 // block_size + 1
        table = torch.randperm(4 * width).view(4, width).int()
        table[2:] = table[0, : lengths[0] // block_size] = -1  # nothing moves in these
        cache = torch.randn(*layers, 4 * width, block_size, *head).to(dtype)
        inputs = {"cache": cache, "lengths": lengths, "nodes": nodes, "block_table": table}
        (moved,) = checked(backend, "eagle_move", inputs)
        assert (moved != cache).any(-1).any(-1).sum() == 9 * math.prod(layers)
    checked(backend, "eagle_move", {name: x if x is cache else x[:0] for name, x in inputs.items()})


@each_device
@pytest.mark.parametrize("block", [-1, 4, 2**31 - 1])
def test_speculative_move_skips_a_block_outside_the_cache(device, block):
    inputs = torch.randn(4, 2, 1, 8), ints([0, 0]), ints([[0, 2], [0, 3]]), ints([[0, 1], [2, block]])
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"EagleMove: block_table\[1, 1\] is {block}, expected one of"):
            functional.eagle_move(*inputs)
    else:
        moved = functional.eagle_move(*(x.to(device) for x in inputs))
        assert torch.equal(moved.cpu(), reference.eagle_move(inputs[0], *(x[:1] for x in inputs[1:])))


def test_speculative_moves_may_not_share_a_block():
    inputs = torch.randn(4, 2, 1, 8), ints([0, 0]), ints([[0, 2], [0, 3]]), ints([[0, 1], [2, 1]])
    with pytest.raises(ValueError, match=r"block_table\[1, 1\] is 1, and slots move in that block"):
        functional.eagle_move(*inputs)


@each_device
def test_speculative_move_of_an_unaligned_cache(device):
    inputs = unaligned(torch.randn(2, 9, 2, 8, device=device).half()), ints([1, 2]), ints([[0, 3], [2, 4]])
    moved = functional.eagle_move(*(x.to(device) for x in inputs))
    assert torch.equal(moved, reference.eagle_move(*inputs))


def examples():
    tree = {"paths": paths_of([TREE] * 2, 7, 4), "draft_ids": ints([DRAFTS] * 2)}
    lengths, ids = {"lengths": ints([3, 4])}, torch.zeros(2, 7).int()
    scores = {"scores": -torch.arange(12.0).view(2, 6), "logits": torch.randn(4, 9)}
    return {
        "eagle_prepare": (tree | lengths, {"layer": 1, "width": 2}),
        "eagle_expand": (tree | scores, {"layer": 1, "width": 2}),
        "eagle_flatten": (tree | lengths | {"roots": ints([1, 2])}, {}),
        "eagle_accept": ({"paths": tree["paths"], "input_ids": ids, "target_ids": ids + 0} | lengths, {}),
        "eagle_move": ({"cache": torch.randn(2, 9, 1, 8), "nodes": ints([[0, 2], [0, 3]])} | lengths, {}),
    }


def model_of(op, inputs, attributes):
    signature, expected = _C.OPS[op_type(op)], expected_of(op, inputs, **attributes)
    types = {entry.name: getattr(inputs.get(entry.name), "dtype", None) for entry in signature.inputs}
    outputs = {entry.name: x.dtype for entry, x in zip(signature.outputs, expected, strict=True)}
    return node_model(op_type(op), types, outputs, **attributes), expected


@pytest.mark.parametrize("opset", [15, 18, 21])
def test_speculative_bodies_follow_the_models_opset(opset):
    for op, (inputs, attributes) in examples().items():
        model, expected = model_of(op, inputs, attributes)
        model.opset_import[0].version = opset
        torch.testing.assert_close(
            run_stock(ortops.attach_bodies(model).SerializeToString(), inputs), expected
        )


MALFORMED = [
    ([[0, 1], [0, 7]], "out of range"),
    ([[1, 2]], "does not start at the root"),
    ([[0, -1, 1]], "follows the padding"),
    ([[0, 2, 1]], "not above its parent's"),
    ([[0, 1, 3], [0, 2, 3]], "node 3 has the parents 1 and 2"),
    ([[0, 1, 2], [0, 3]], "node 3 is out of order"),
    ([[0, 2]], "node 2 is out of order"),
]
each_tree_op = pytest.mark.parametrize("op", [op for op in examples() if op != "eagle_move"])


@each_tree_op
def test_speculative_ops_name_a_trees_fault_on_the_cpu(op):
    inputs, attributes = examples()[op]
    session = open_session(model_of(op, inputs, attributes)[0].SerializeToString(), "cpu")
    for tree, fault in MALFORMED:
        with pytest.raises(Exception, match=rf"{op_type(op)}: paths\[1\] is no tree.*{fault}"):
            session.run(None, inputs | {"paths": paths_of([TREE, tree], 7, 4)})


@pytest.mark.gpu
@each_tree_op
def test_speculative_eager_kernels_take_a_malformed_tree_for_its_root(op):
    inputs, attributes = examples()[op]
    expected = getattr(reference, op)(**inputs | {"paths": paths_of([[], TREE], 7, 4)}, **attributes)
    for tree, _ in MALFORMED:
        given = {name: x.cuda() for name, x in (inputs | {"paths": paths_of([tree, TREE], 7, 4)}).items()}
        torch.testing.assert_close(
            getattr(functional, op)(**given, **attributes), expected, check_device=False
        )


@pytest.mark.gpu
def test_speculative_eager_kernels_survive_garbage():
    extremes = ints([-(2**31), -2, -1, 0, 1, 2, 3, 6, 7, 256, 2**30, 2**31 - 1])
    for op, (inputs, attributes) in examples().items():
        extra = {"token_map": ints([1, 2])} if op in ("eagle_prepare", "eagle_flatten") else {}
        for name in [name for name, x in inputs.items() if x.dtype == torch.int32] * 20:
            wrong = {name: extremes[torch.randint(len(extremes), inputs[name].shape)]}
            getattr(functional, op)(
                **{n: x.cuda() for n, x in (inputs | extra | wrong).items()}, **attributes
            )
        checked("eager-cuda", op, inputs, **attributes)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("eagle_prepare", {"paths": torch.zeros(2, 7).int()}, r"paths.*\[batch, nodes, depth\]"),
        ("eagle_prepare", {"paths": torch.zeros(2, 257, 4).int()}, "1 to 256 nodes and columns"),
        ("eagle_prepare", {"draft_ids": torch.zeros(2, 7).int()}, "draft_ids has shape"),
        ("eagle_prepare", {"layer": 0}, "layer is 0"),
        ("eagle_prepare", {"layer": 2, "width": 129}, "width is 129, expected 1 to 128"),
        ("eagle_prepare", {"width": 1}, "more nodes with children at layer 1 than the width, 1"),
        ("eagle_prepare", {"lengths": ints([0, -2])}, r"lengths\[1\] is -2"),
        ("eagle_prepare", {"token_map": ints([1] * 16)}, r"draft_ids\[0, 5\] is 16, and token_map has 16"),
        ("eagle_expand", {"layer": 3}, "layer is 3"),
        ("eagle_expand", {"width": 10}, "at most the vocabulary's 9"),
        ("eagle_expand", {"logits": torch.zeros(2, 9)}, "width rows for each request"),
        ("eagle_expand", {"scores": torch.ones(2, 6)}, r"scores\[0, 0\] is 1"),
        ("eagle_flatten", {"roots": ints([1])}, "roots has shape"),
        ("eagle_flatten", {"uniform": torch.zeros(2, 7)}, "uniform has shape"),
        ("eagle_flatten", {"max_length": -1}, "max_length is -1"),
        ("eagle_accept", {"target_ids": torch.zeros(14).int()}, "target_ids has shape"),
        ("eagle_move", {"cache": torch.zeros(2, 9, 8)}, "cache has shape"),
        (
            "eagle_move",
            {"nodes": ints([[0, 2], [0, 5]])},
            r"nodes\[1, 1\] is 5, expected ids that ascend below 5",
        ),
        ("eagle_move", {"nodes": ints([[2, 1], [0, 1]])}, r"nodes\[0, 1\] is 1"),
        ("eagle_move", {"nodes": ints([[-1, 1], [0, 1]])}, r"nodes\[0, 1\] is 1"),
    ],
)
def test_speculative_op_mistakes(op, changes, message):
    inputs, attributes = examples()[op]
    with pytest.raises(ValueError, match=f"{op_type(op)}: .*{message}"):
        getattr(functional, op)(**inputs | attributes | changes)
