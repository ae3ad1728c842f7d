"""A Llama's loss and gradients: the time and the peak memory of its exported graph, against torch."""

import copy
import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import ortops
from benchmarks.driver import Row, Run, Tensors, bound
from benchmarks.llamas import config_of
from ortops.export import export_gradients
from ortops.runtime.environment import CUDA

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_hidden_layers": 2}


def _settle() -> int:
    """Gives the bytes of the GPU that torch does not hold."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _with_peak(start: Callable[[], Run]) -> tuple[Run, int]:
    """Of torch's tensors, and of all that a session takes from the driver, which it never gives back."""
    outside, tensors = _settle(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run = start()
    for _ in range(3):
        run()
    return run, torch.cuda.max_memory_allocated() - tensors + _settle() - outside


def _session(path: Path, inputs: Tensors, parameters: Tensors, binds: bool) -> Run:
    """A run gives the loss and the gradients."""
    provider = {"user_compute_stream": torch.cuda.current_stream().cuda_stream}
    session = ortops.InferenceSession(path, [(CUDA, provider)], cuda_graph=True)
    names, feed = ["loss", *(f"{name}.grad" for name in parameters)], {**inputs, **parameters}
    if not binds:
        return lambda: session.run(names, feed)
    outputs = [torch.empty((), device="cuda"), *map(torch.empty_like, parameters.values())]
    run = bound(session, feed, dict(zip(names, outputs, strict=True)), replayed=True)
    return lambda: run() or outputs


def _check(found: Any, eager: Any, compiled: Any) -> None:
    """All three round to bf16, so ours may differ from eager torch by twice as much as torch.compile does."""
    for ours, wanted, peer in zip(found, eager, compiled, strict=True):
        error, usual = ((x.float() - wanted.float()).norm() for x in (ours, peer))
        assert error <= 2 * usual + 1e-3 * wanted.float().norm(), f"{error} against {usual}"


def _in_torch(model: Any, batch: Tensors, compiles: bool) -> Run:
    """Under torch.compile, transformers would give its attention a dense mask. Without one, it is faster."""
    hf.AttentionInterface.register("maskless", sdpa_attention_forward)
    parameters = list(model.parameters())
    module = copy.deepcopy(model, {id(x): x for x in parameters})
    module.config._attn_implementation = "maskless"
    module = torch.compile(module, dynamic=False) if compiles else module

    @torch.enable_grad()
    def run() -> object:
        loss = module(**batch).loss
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    run()
    return run


def _rows(name: str, config: Any, shape: tuple[int, int], forms: list[bool]) -> Iterator[Row]:
    """A lean form has the options that save memory, and bound buffers."""
    config.use_cache = False
    with torch.device("cuda"):
        model = hf.LlamaForCausalLM(config).to(torch.bfloat16)
    ids = torch.randint(config.vocab_size, shape, device="cuda")
    batch, parameters = {"input_ids": ids, "labels": ids}, dict(model.named_parameters())
    weights = sum(x.nbytes for x in parameters.values())
    peers = {"torch": _in_torch(model, batch, False), "torch.compile": _in_torch(model, batch, True)}
    with tempfile.TemporaryDirectory() as folder:
        paths = {is_lean: Path(folder, f"{is_lean}.onnx") for is_lean in forms}
        for is_lean, path in paths.items():
            export_gradients(
                model, batch, path, with_results=not is_lean, store_parameters=not is_lean, check=False
            )
        peaks = {peer: weights + _with_peak(lambda run=run: run)[1] for peer, run in peers.items()}
        for is_lean, path in paths.items():
            ours, peak = _with_peak(functools.partial(_session, path, batch, parameters, is_lean))
            _check(ours(), *(run() for run in peers.values()))
            label = f"{name}, {shape[0]} x {shape[1]} tokens{'' if is_lean else ', defaults'}"
            yield Row(label, ours, peers, peak_bytes={"ortops": weights + peak, **peaks})


def rows() -> Iterator[Row]:
    yield from _rows("Llama", hf.LlamaConfig(**SMALL, vocab_size=8000), (8, 1024), [True, False])
    large = config_of("1B")
    large.tie_word_embeddings = True
    yield from _rows("Llama 1B", large, (4, 2048), [True])
