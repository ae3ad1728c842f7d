"""A decoder's or a draft head's graph. docs/generation.md lists its inputs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ortops import _C
from ortops.engine.device import Device
from ortops.engine.runs import Graph, Run
from ortops.formats.fp8_cache import KEY_OFFSET, KEY_SCALE, MAX_PREFILLS, with_fp8_cache
from ortops.formats.generation import BLOCKS_PREFIX, NEW_PREFIX, TABLE_PREFIX, damaged
from ortops.formats.migration import current_graph
from ortops.runtime.arrays import Buffer

STEP_INPUTS = ("input_ids", "positions", "query_starts", "cache_lengths", "logit_rows")


class Model(Graph):
    def __init__(
        self, device: Device, path: Path, cuda_graph: bool | None, kernels: bool, fp8_cache: bool = False
    ) -> None:
        graph, self.has_fp8_cache = current_graph(path), fp8_cache
        if fp8_cache:
            graph = with_fp8_cache(graph, path)
        super().__init__(device, graph, kernels, path.parent if isinstance(graph, bytes) else None)
        self._path = path
        self.caches: dict[str, list[str]] = {}  # the inputs of each group of layers
        for name, (axes, _) in self.inputs.items():
            if axes and str(axes[0]).startswith(BLOCKS_PREFIX):
                self.caches.setdefault(str(axes[0]).removeprefix(BLOCKS_PREFIX), []).append(name)
        self.tables = [TABLE_PREFIX + group for group in self.caches]
        self.require(
            [*STEP_INPUTS, *(self.tables or [f"{TABLE_PREFIX}*"]), "max_queries", "balance"], ["logits"]
        )
        self.key_smoothing: dict[str, Buffer] = {}  # neutral, until `smooth_keys`
        for name, declared in self.inputs.items():
            if name.startswith((KEY_OFFSET, KEY_SCALE)):
                self.key_smoothing[name] = buffer = device.empty(*declared.layout({}))
                device.write(buffer, np.full(buffer.shape, name.startswith(KEY_SCALE)))
        attention = f"{_C.DOMAIN}::{'Quant' * fp8_cache}PagedAttention"
        self.is_fused = any(attention in kinds for kinds in self.placement.values())
        # The GPU's kernels touch only the blocks that a step names, where a function body reads them all.
        self.is_fused_on_gpu = self.is_fused and self.is_all_on_gpu
        if cuda_graph and not self.is_fused_on_gpu:
            raise ValueError("cuda_graph=True needs the ortops kernels, and an export that is fused")
        self.cuda_graph = self.is_fused_on_gpu if cuda_graph is None else cuda_graph

    def require(self, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        if missing := ({*inputs} - self.inputs.keys()) | ({*outputs} - self.outputs.keys()):
            raise damaged(self._path, f"its graph lacks {', '.join(sorted(missing))}")

    def bound(
        self,
        buffers: Mapping[str, Buffer],
        results: Mapping[str, Buffer],
        max_queries: int,
        balance: bool,
        max_prefills: int | None = None,
    ) -> Run:
        """Takes its inputs from `buffers`. Without `ancestors` there, each token follows the one before."""
        hints = {"max_queries": max_queries, "balance": balance}
        hints[MAX_PREFILLS] = buffers["cache_lengths"].shape[0] if max_prefills is None else max_prefills
        given = {name: Buffer.of(np.array([value], np.int64)) for name, value in hints.items()}
        given |= self.key_smoothing
        if "ancestors" in self.inputs and "ancestors" not in buffers:
            sizes = {"tokens": buffers["positions"].shape[0], "tree": 0}
            given["ancestors"] = self.device.empty(*self.inputs["ancestors"].layout(sizes))
        inputs = {name: given.get(name) or buffers[name] for name in self.inputs}
        written = {NEW_PREFIX + name: x for name, x in inputs.items() if NEW_PREFIX + name in self.outputs}
        return Run(self, inputs, {**results, **written})
