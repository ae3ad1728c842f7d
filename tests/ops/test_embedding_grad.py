import pytest
import torch

from ortops.export.ops.embedding import EMBEDDING_GRAD
from tests.support import cases
from tests.support.harness import each_device, each_float


def embedding_grad(dy, ids, rows, **others):
    return EMBEDDING_GRAD(*EMBEDDING_GRAD.with_defaults(dy=dy, ids=ids, rows=rows, **others))


@each_device
@each_float
@pytest.mark.parametrize(
    ("tokens", "rows", "cols"),
    [((2, 5), 7, 13), ((3, 1700), 2, 64), ((9000,), 300, 40), ((), 4, 8), ((0,), 3, 8)],
)
def test_sums_in_a_fixed_order(device, dtype, tokens, rows, cols):
    ids = (torch.randint(-rows, rows, tokens) * (torch.rand(tokens) < 0.7)).to(device)  # 0 is frequent
    dy, residual = (torch.randn(*shape, cols, device=device).to(dtype) for shape in (tokens, (rows,)))
    for others in ({}, {"residual": residual, "padding_index": 1}):
        wanted = torch.zeros(rows, cols, dtype=torch.float64, device=device)
        wanted.index_add_(0, ids.flatten() % rows, dy.double().view(-1, cols))
        if others:
            wanted[1] = 0
            wanted += residual
        found = embedding_grad(dy, ids, rows, **others)
        cases.assert_rounded(found, wanted, atol=1e-6 * (1 + ids.numel()) ** 0.5)
        assert torch.equal(found, embedding_grad(dy, ids, rows, **others))


@each_device
@pytest.mark.parametrize("wrong", [3, -4, 2**32])
def test_an_id_outside_the_table(device, wrong):
    dy, ids = torch.ones(2, 1, device=device), torch.tensor([1, wrong], device=device)
    if device == "cuda":  # where Gather has read zeros for it
        assert embedding_grad(dy, ids, 3).flatten().tolist() == [0, 1, 0]
    else:
        with pytest.raises(ValueError, match=f"EmbeddingGrad: ids holds {wrong}, expected -3 to 2"):
            embedding_grad(dy, ids, 3)
