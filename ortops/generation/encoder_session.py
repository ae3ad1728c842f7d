"""Runs an encoder-decoder's encoder, whose results are the keys and values of each cross attention."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ortops.generation.batch_state import BatchState
from ortops.generation.device import Device
from ortops.runtime import arrays
from ortops.runtime.binding import bind


class EncoderSession:
    def __init__(self, device: Device, path: Path, kernels: bool) -> None:
        self._device, self._session = device, device.open(path, kernels)
        first = self._session.get_inputs()[0]
        # A speech model's [mel bins, frames].
        self.features = (first.shape[1], first.shape[2]) if first.name == "input_features" else None

    def run(self, source: Mapping[str, Any], source_lengths: Sequence[int], state: BatchState) -> None:
        inputs = {}
        for arg in self._session.get_inputs():
            values = source[arg.name]
            inputs[arg.name] = self._device.empty(values.shape, arrays.declared_onnx_type(arg.type) or 0)
            self._device.write(inputs[arg.name], values)
        binding = self._session.io_binding()
        bind(binding, inputs, {arg.name: state.buffers[arg.name] for arg in self._session.get_outputs()})
        self._device.queue(self._session, binding)
        state.write("source_lengths", source_lengths)  # which waits, so the inputs can go
