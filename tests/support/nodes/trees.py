"""Examples of EAGLE's ops."""

import numpy as np


class _Trees:
    """A batch of random breadth-first trees, in which row n of the paths leads to node n."""

    def __init__(self, d, deepest=None):
        self.batch, self.nodes, self.columns = d.size(2, 3, 1, 40), d.size(6, 8, 32, 200), d.size(3, 4, 7)
        self.layer = int(d.ints(0, self.columns - 2))
        deepest = self.layer if deepest == "layer" else self.columns - 1
        self.paths = np.full((self.batch, self.nodes, self.columns), -1, np.int32)
        self.scores = np.full((self.batch, self.nodes), -np.inf, np.float32)
        self.paths[:, 0, 0], self.scores[:, 0] = 0, 0
        for paths, scores in zip(self.paths, self.scores, strict=True):
            parent = 0
            for node in range(1, d.pick(self.nodes, self.nodes // 2)):
                parent = min(parent + d.flip(0.4), node - 1)
                if (depth := (paths[parent] >= 0).sum()) > deepest:
                    break
                paths[node], scores[node] = paths[parent], scores[parent] - d.factors()
                paths[node, depth] = node
        self.depths = (self.paths >= 0).sum(-1) - 1
        self.vocabulary = max(d.size(11, 16, 1000, 32000, 50257), self.nodes)
        self.given = {"paths": self.paths, "draft_ids": d.ints(0, 9, self.batch, self.nodes - 1)}


def _draft(d):
    trees = _Trees(d)
    parents = (np.unique(p[p[:, trees.layer + 1] >= 0, trees.layer]) for p in trees.paths)
    rows, is_top_k = sum(map(len, parents)) + 1, d.flip(0.7)
    return trees.given | {
        "logits": d.floats(rows, min(trees.vocabulary, max(2_000_000 // rows, trees.nodes)), scale=3),
        "draft_lens": ((trees.depths > 0) & (trees.depths <= trees.layer)).sum(1, dtype=np.int32),
        "rand_sample": None if is_top_k else d.factors(rows, low=0, high=1),
        "layer": trees.layer,
        "top_k_sampling": is_top_k,
    }


def _expand(d):
    trees = _Trees(d, deepest="layer")
    width = min(d.size(2, 3, 10, 32), trees.vocabulary)
    rows = trees.batch * (width if trees.layer else 1)
    logits = d.floats(rows, min(trees.vocabulary, 2_000_000 // rows), scale=3)
    return trees.given | {
        "logits": logits,
        "scores": trees.scores[:, 1:],
        "layer": trees.layer,
        "width": width,
    }


def _requests(d, trees):
    return {"lengths": d.ints(-1, 20, trees.batch), "token_map": d.maybe(d.ints(0, 99, 10))}


def _prepare(d):
    trees = _Trees(d)
    layer, scores = trees.layer + 1, d.maybe(trees.scores[:, 1:])
    width = int((trees.depths[..., None] == np.arange(1, layer + 1)).sum(1).max(initial=1))
    if scores is not None or width * layer > 256:
        scores, width = trees.scores[:, 1:], d.size(2, 3, 10)
    return trees.given | _requests(d, trees) | {"scores": scores, "layer": layer, "width": width}


def _flatten(d):
    trees = _Trees(d)
    given = {"roots": d.ints(0, 9, trees.batch), "max_length": d.maybe(20)}
    uniform = d.maybe(d.factors(trees.batch, trees.columns, low=0, high=1))
    return trees.given | _requests(d, trees) | given | {"uniform": uniform}


def _accept(d):
    trees = _Trees(d)
    ids = {name: d.ints(0, 1, trees.batch, trees.nodes) for name in ("input_ids", "target_ids")}
    return ids | {"paths": trees.paths, "lengths": d.ints(-1, 20, trees.batch)}


def _move(d):
    trees = _Trees(d)
    cache = d.floats(*d.pick((), (2,)), trees.batch, trees.nodes + 4, d.size(1, 2), d.size(3, 8, 64))
    deepest = trees.paths[np.arange(trees.batch), trees.depths.argmax(1)]
    given = {"cache": cache, "lengths": d.ints(-1, 4, trees.batch), "nodes": deepest}
    if d.flip():
        block_size = d.size(3, 4, 16, 128)
        width = -(-(trees.nodes + 4) // block_size)
        given["block_table"] = d.rng.permutation(trees.batch * width).astype(np.int32).reshape(-1, width)
        given["cache"] = d.floats(*cache.shape[:-4], trees.batch * width + 1, block_size, *cache.shape[-2:])
    return given


MAKERS = {
    "EagleDraft": _draft,
    "EagleExpand": _expand,
    "EaglePrepare": _prepare,
    "EagleFlatten": _flatten,
    "EagleAccept": _accept,
    "EagleMove": _move,
}
