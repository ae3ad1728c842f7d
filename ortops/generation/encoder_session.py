"""Runs an encoder-decoder's encoder, whose results are the keys and values of each cross attention."""

from pathlib import Path

from ortops.frontend.prompts import Batch
from ortops.generation.batch_state import Workspace
from ortops.generation.device import Device
from ortops.runtime import arrays
from ortops.runtime.binding import bind


class Encoder:
    def __init__(self, device: Device, path: Path, kernels: bool) -> None:
        self._device, self._session = device, device.open(path, kernels)
        first = self._session.get_inputs()[0]
        # A speech model's [mel bins, frames].
        self.features = (first.shape[1], first.shape[2]) if first.name == "input_features" else None

    def run(self, batch: Batch, space: Workspace) -> None:
        inputs = {}
        for end in self._session.get_inputs():
            values = batch.encoder_inputs[end.name]
            inputs[end.name] = self._device.empty(values.shape, arrays.declared_onnx_type(end.type) or 0)
            self._device.write(inputs[end.name], values)
        binding = self._session.io_binding()
        bind(binding, inputs, {end.name: space.state[end.name] for end in self._session.get_outputs()})
        self._device.queue(self._session, binding)
        space.write("source_lengths", batch.source_lengths)  # which waits, so the inputs can go
