import itertools
import json
import math
import random
from pathlib import Path

import pytest
import torch

from ortops.export import functional
from tests.support import cases
from tests.support.harness import each_backend, each_device, each_float, each_kernel
from tests.support.runners import OpRunner

REQUIRED = json.loads((Path(__file__).parents[1] / "data" / "eagle_draft.json").read_text())


def rows_at(trees, layer):
    return sum(len({path[layer] for path in tree if len(path) > layer + 1}) for tree in trees)


@each_backend
@pytest.mark.parametrize("index", range(6))
def test_required_cases(backend, index):
    case = REQUIRED[index]
    inputs = {"logits": torch.tensor(case["logits"], dtype=getattr(torch, case["dtype"]))}
    inputs |= {name: torch.tensor(case[name]).int() for name in ("paths", "draft_ids", "draft_lens")}
    inputs["rand_sample"] = torch.rand(len(case["logits"]))
    ids, lens = OpRunner(backend, "eagle_draft", inputs, layer=case["layer"]).check(inputs)
    assert (ids.tolist(), lens.tolist()) == (case["expected_ids"], case["expected_lens"])


def node(backend, dtype=torch.float32, layer=0, draws=False, **options):
    example = cases.eagle_inputs(torch.randn(4, 9).to(dtype), [[[0, 1, 2, 3, 4]]] * 2, 6)
    example |= {"rand_sample": torch.rand(4)} if draws else {}
    return OpRunner(backend, "eagle_draft", example, layer=layer, top_k_sampling=not draws, **options)


@each_backend
@each_float
def test_random_trees_layer_by_layer(backend, dtype):
    pick, layers = random.Random(0), [node(backend, dtype, layer) for layer in range(4)]
    for batch, nodes, vocabulary in [
        (1, 2, 7),
        (5, 12, 8),
        (9, 64, 1001),
        (3, 300, 50),
        (600, 6, 33),
        (0, 4, 9),
    ]:
        trees = [cases.random_tree(pick, nodes, 4) if pick.random() < 0.9 else [] for _ in range(batch)]
        inputs = cases.eagle_inputs(torch.empty(0), trees, nodes)
        inputs["draft_ids"].random_(99), inputs["draft_lens"].random_(99)  # layer 0 ignores both
        for layer in range(inputs["paths"].shape[2]):
            inputs["logits"] = torch.randn(rows_at(trees, layer) + pick.choice([0, 2]), vocabulary).to(dtype)
            inputs["draft_ids"], inputs["draft_lens"] = layers[layer].check(inputs)
        assert inputs["draft_lens"].tolist() == [max(map(max, tree), default=0) for tree in trees]


@each_kernel
@each_float
def test_vocabularies(backend, dtype):
    op = node(backend, dtype)
    for vocabulary in (1, 505, 512, 513, 32000, 50257, 128256, 131072, 262144):
        trees = [cases.fan(min(count, vocabulary)) for count in (1, 10, 16, 17, 70)]
        op.check(cases.eagle_inputs(torch.randn(5, vocabulary).to(dtype), trees, 71))
    op.check(cases.eagle_inputs(torch.randn(2, 1500).to(dtype), [cases.fan(1500)] * 2, 1501))
    op.check(cases.eagle_inputs(torch.randn(0, 8).to(dtype), [[[0]]] * 2, 1))


@pytest.mark.gpu
def test_the_largest_batch_and_vocabulary():
    logits = torch.randn(512, 262144, device="cuda").half()
    ids, lens = node("cuda", torch.float16)(cases.eagle_inputs(logits, [cases.fan(10)] * 512, 11))
    assert lens.eq(10).all()
    assert torch.equal(ids, logits.argsort(descending=True, stable=True)[:, :10].int().cpu())


@pytest.mark.gpu
def test_a_cuda_graph_follows_logits_and_trees():
    op, pick = node("cuda", cuda_graph=True), random.Random(0)
    for _ in range(5):
        trees = [[[0, 1, 2, 3]], *(cases.random_tree(pick, 30, 4) for _ in range(20))]
        op.check(inputs := cases.eagle_inputs(torch.randn(21, 32000), trees, 30))
    assert op.session_for(inputs).graph_count == 1


@each_backend
@each_float
@pytest.mark.parametrize("vocabulary", [40, 20001])
def test_ties_go_to_the_lower_id_and_nan_ranks_last(backend, dtype, vocabulary):
    logits = torch.full((7, vocabulary), math.nan)
    logits[1, 30], logits[1, -1], logits[1, 5] = -math.inf, math.inf, -1e4
    logits[2] = 0
    logits[2, ::2] = -0.0
    logits[3] = torch.randint(3, (vocabulary,)) / 1000
    logits[4], logits[5], logits[6] = torch.arange(vocabulary), -torch.arange(vocabulary), -math.inf
    ids, _ = node(backend, dtype).check(cases.eagle_inputs(logits.to(dtype), [cases.fan(20)] * 7, 21))
    assert ids[0].tolist() == ids[2].tolist() == ids[6].tolist() == list(range(20))
    assert ids[1, :5].tolist() == [vocabulary - 1, 5, 30, 0, 1]


@each_kernel
@each_float
def test_a_draw_is_set_by_its_seed(backend, dtype):
    for vocabulary in (30, 5003, 32000):
        inputs = cases.eagle_inputs(torch.randn(vocabulary).to(dtype).repeat(3, 1), [cases.fan(20)] * 3, 21)
        ids, _ = node(backend, dtype, draws=True).check(
            inputs | {"rand_sample": torch.tensor([0.5, 0.25, 0.5])}
        )
        assert ids[0].tolist() == ids[2].tolist() != ids[1].tolist()


@each_device
def test_draws_follow_the_softmax_without_replacement(device):
    count, chances = 20000, torch.tensor([0.5, 0.3, 0, 0.15, 0.05])
    inputs = cases.eagle_inputs(chances.log().repeat(count, 1), [cases.fan(2)], 3)
    inputs |= {
        name: inputs[name].repeat_interleave(count, 0) for name in ("paths", "draft_ids", "draft_lens")
    }
    ids, _ = node(device, draws=True)(inputs | {"rand_sample": torch.rand(count)})
    for first, second in itertools.product(range(5), repeat=2):
        chance = 0 if first == second else chances[first] * chances[second] / (1 - chances[first])
        seen = (ids == torch.tensor([first, second])).all(1).sum()
        assert abs(seen - count * chance) <= 4.5 * (count * chance) ** 0.5


# The middle request's tree and earlier length, and what the CPU kernel says. Each has one row at layer 1.
FAULTS = [
    ([[0, 1, 99]], 1, "an id is out of range"),
    ([[0, 1, 2], [0, -5]], 1, "an id is out of range"),
    ([[1, 2, 3]], 1, "does not start at the root"),
    ([[0, 1, 2], [0, -1, 3]], 1, "an id follows the padding"),
    ([[0, 1, 1]], 1, "not above its parent's"),
    ([[0, 1, 2], [0, 2]], 2, "node 2 has the parents 1 and 0"),
    ([[0, 1, 2], [0, 3]], 2, "node 3 is out of order"),
    ([[0, 1, 3]], 1, "node 3 is out of order"),
    ([[0, 1, 2 + i] for i in range(5)], 1, "has 5 children, expected at most the vocabulary's 4"),
    ([[0, 1, 2], [0, 1, 3]], 6, "more tokens than its 7 slots"),
    ([[0, 1, 2]], -1, r"draft_lens\[1\] is -1, expected 0 to 7"),
    ([[0, 1, 2]], 2**31 - 1, r"draft_lens\[1\] is 2147483647"),
]


def inputs_around(tree, length, rows=3):
    inputs = cases.eagle_inputs(torch.eye(4)[:rows], [[[0, 1, 2]], tree, [[0, 1, 2]]], 8)
    inputs["draft_ids"][:, 0], inputs["draft_lens"] = 3, torch.tensor([1, length, 1]).int()
    return inputs


@pytest.mark.parametrize(("tree", "length", "message"), FAULTS)
def test_the_cpu_reports_a_fault(tree, length, message):
    with pytest.raises(ValueError, match=f"EagleDraft: .*{message}"):
        functional.eagle_draft(**inputs_around(tree, length), layer=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("tree", "length", "message"), FAULTS)
def test_cuda_fails_only_the_request_at_fault(tree, length, message):
    ids, lens = node("eager-cuda", layer=1)(inputs_around(tree, length))
    assert lens.tolist() == [2, -1, 2]
    assert ids.tolist() == [[3, 0, *[-1] * 5], [-1] * 7, [3, 2, *[-1] * 5]]


@each_device
def test_too_few_rows(device):
    op, inputs = node(device, layer=1), inputs_around([[0, 1, 2]], 1, rows=2)
    if device == "cuda":
        assert op(inputs)[1].tolist() == [2, 2, -1]
    else:
        with pytest.raises(Exception, match="logits has 2 rows, expected at least 3"):
            op(inputs)


@pytest.mark.gpu
def test_cuda_stays_in_bounds_on_garbage():
    for high in (3, 40, 2**31 - 1):
        inputs = cases.eagle_inputs(torch.randn(5, 100), [[[0, 1, 2, 3]]] * 70, 32)
        inputs["paths"].random_(-2, high), inputs["draft_lens"].random_(-2, high)
        ids, lens = node("eager-cuda", layer=1)(inputs)
        assert ids.eq(-1).all() and lens.eq(-1).all()
