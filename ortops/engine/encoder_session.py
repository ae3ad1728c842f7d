"""Runs an encoder-decoder's encoder, whose results are the keys and values of each cross attention."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ortops.engine.device import Device
from ortops.engine.request import Source
from ortops.runtime import arrays
from ortops.runtime.arrays import Buffer
from ortops.runtime.binding import bind

_SOURCE_STEP = 32  # texts are padded to a multiple of this, so that similar steps share their shapes


class EncoderSession:
    def __init__(self, device: Device, path: Path, kernels: bool) -> None:
        self._device, self._session = device, device.open(path, kernels)
        first = self._session.get_inputs()[0]
        # A speech model's [mel bins, frames].
        self.features = (first.shape[1], first.shape[2]) if first.name == "input_features" else None

    def run(
        self, sources: Sequence[Source], blocks: Sequence[Sequence[int]], caches: Mapping[str, Buffer]
    ) -> None:
        """Puts each source's results into its blocks of the caches."""
        device, longest = self._device, max(source.length for source in sources)
        width = longest if self.features else -(-longest // _SOURCE_STEP) * _SOURCE_STEP
        with device.lock:
            inputs, results, copies = {}, {}, []
            for arg in self._session.get_inputs():
                rows = [source.inputs[arg.name] for source in sources]
                values = np.array(
                    rows if self.features else [np.pad(row, (0, width - len(row))) for row in rows]
                )
                inputs[arg.name] = device.scratch(
                    ("encoder", arg.name), values.shape, arrays.declared_onnx_type(arg.type) or 0
                )
                device.write(inputs[arg.name], values)
            for name in (arg.name for arg in self._session.get_outputs()):
                cache = caches[name]
                count, size, heads, head_size = cache.shape
                results[name] = result = device.scratch(
                    name, [len(sources), width, heads * head_size], cache.onnx_type
                )
                slot = cache.nbytes // (count * size)
                copies += [
                    (
                        cache.address + block * size * slot,
                        result.address + (row * width + first) * slot,
                        min(size, source.length - first) * slot,
                    )
                    for row, source in enumerate(sources)
                    for first, block in zip(range(0, source.length, size), blocks[row], strict=True)
                ]
            binding = self._session.io_binding()
            bind(binding, inputs, results)
            device.queue(self._session, binding)
            device.start_copies(copies)
