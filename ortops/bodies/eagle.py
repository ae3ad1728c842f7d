"""EagleDraft in standard ONNX. B is the batch, T the nodes, and R the rows."""

from onnx import TensorProto, helper

from ortops.bodies.builder import Body


def _children(op: Body, layer: int) -> str:
    """[B,T]: how many children each node has at this layer."""
    paths = op.int64("paths")
    nodes = op.count_to(op.size(paths, 1))
    parents = op.slice(paths, 2, layer, layer + 1)
    padded = op("Concat", paths, op("Expand", op.integer(-1), op("Shape", parents)), axis=2)
    leads_to = op("Equal", op.slice(padded, 2, layer + 1, layer + 2), nodes)  # [B, path, child]
    leads_from = op("Transpose", op("Equal", parents, nodes), perm=[0, 2, 1])  # [B, parent, path]
    linked = op("Greater", op("MatMul", op.fp32(leads_from), op.fp32(leads_to)), 0)
    return op.reduce("ReduceSum", op.int64(linked), 2)


def best_tokens(op: Body, count: str) -> str:
    """[R + 1, count]. The spare row gives every index something to pick."""

    def double(value: float) -> str:
        return op("Constant", value=helper.make_tensor("value", TensorProto.DOUBLE, [], [value]))

    # TopK puts NaN first. On a GPU it breaks ties at will, and takes tiny doubles for equal.
    # Scaled up, they have room for NaN below the infinities, and for a token's id below a logit's last bit.
    logits = op.fp32("logits")
    scores = op("Mul", op("Cast", logits, to=TensorProto.DOUBLE), double(1e100))
    scores = op("Max", op("Min", scores, double(1e200)), double(-1e200))
    scores = op("Where", op("IsNaN", logits), double(-1e250), scores)
    nudges = op("Mul", op("CastLike", op.count_to(op.size(logits, 1)), scores), double(2**-50))
    scores = op("Sub", scores, op("Mul", op("Add", op("Abs", scores), double(1e40)), nudges))
    spare = op("Expand", double(0), op("Concat", op.ints(1), op("Shape", logits, start=1), axis=0))
    return op.top_indices(op("Concat", scores, spare, axis=0), count)


def eagle_draft(op: Body) -> list[str] | None:
    if not op.option("top_k_sampling"):
        return None
    layer = op.option("layer")
    counts = _children(op, layer)
    batch, nodes, zero = op.size(counts, 0), op.size(counts, 1), op.integer(0)
    flat_counts = op.reshape(counts, op("Mul", batch, nodes))
    most = op.reduce("ReduceMax", op("Concat", flat_counts, op.ints(1), axis=0), 0)
    tokens = op("Reshape", best_tokens(op, most), op.ints(-1))

    # For each node, where its row's tokens start in `tokens`, less where they start among the new slots.
    has_row = op.int64(op("Greater", flat_counts, zero))
    rows = op.reshape(op("CumSum", has_row, zero, exclusive=1), batch, nodes)
    ends = op("CumSum", counts, op.integer(1))
    shifts = op("Sub", op("Mul", rows, most), op("Sub", ends, counts))

    kept = op("Mul", op.int64("draft_lens"), op.integer(int(layer > 0)))
    added = op.reduce("ReduceSum", counts, 1)
    places = op("Sub", op.count_to(op.size("draft_ids", 1)), op.unsqueeze(kept, 1))  # [B,T-1], among the new
    owners = op.reduce(
        "ReduceSum", op.int64(op("LessOrEqual", op.unsqueeze(ends, 1), op.unsqueeze(places, 2))), 2
    )
    owners = op("Min", owners, op("Sub", nodes, op.integer(1)))
    is_kept = op("Less", places, zero)
    is_new = op("And", op("Not", is_kept), op("Less", places, op.unsqueeze(added, 1)))
    picks = op("Where", is_new, op("Add", op("GatherElements", shifts, owners, axis=1), places), zero)
    new_ids = op("Where", is_new, op("Gather", tokens, picks), op.integer(-1))
    return [
        op("Where", is_kept, "draft_ids", op("CastLike", new_ids, "draft_ids")),
        op("CastLike", op("Add", kept, added), "draft_lens"),
    ]


BODIES = {"EagleDraft": eagle_draft}
