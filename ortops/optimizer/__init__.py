"""`ortops.optimize`: moves an existing ONNX model onto the ortops ops, without torch."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from ortops import formats
from ortops.formats.saving import staged
from ortops.optimizer import files, packing, passes, precision
from ortops.optimizer.checking import check_against
from ortops.optimizer.exact_source import inexact_nodes
from ortops.optimizer.examples import Examples
from ortops.optimizer.nodes import drop_unused_outputs
from ortops.optimizer.padding import of_blind_queries
from ortops.optimizer.probing import Probe
from ortops.progress import step
from ortops.report import Left, Report
from ortops.runtime import arrays, environment, fitness
from ortops.runtime.session import choose_providers


def optimize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    examples: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
    *,
    dtype: object = None,
    tf32: bool = False,
    pack_tokens: bool = False,
    external_data: bool | None = None,
    tolerance: float | None = None,
    verbose: bool = True,
) -> Report:
    """Writes the model of the ONNX file `source` on the ortops ops, with the same inputs and outputs.

    The source runs on made-up inputs, and on `examples`, which are arrays by input name. That shows each
    value's type and rank. The result is written only if its relative error against the source is within
    `tolerance`, which by default suits the dtype.

    `dtype`, "fp16" or "bf16", runs the new nodes of an fp32 model in 16 bits, and `tf32` lets their GEMMs
    use TF32. With `pack_tokens`, an encoder leaves its padding out, so its results there are unspecified.
    """
    source, destination = formats.model_file(Path(source)), Path(destination)
    narrow = precision.named(dtype)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}, expected a number that is not negative")
    (provider,) = choose_providers(None, cuda_graph=False)
    report = Report(destination)
    with staged(destination) as stage:
        with step(f"reading {source}", verbose):
            model = files.load(source)
            files.require_unharmed(model, source, destination)
            inputs = Examples(model, [examples] if isinstance(examples, Mapping) else examples)
        with step("running it", verbose):
            if provider == environment.CUDA:
                needs = fitness.Needs.of(onnx.load(source, "protobuf", load_external_data=False))
                provider = fitness.provider_for_check(needs)
            facts = Probe(model, source, [provider]).trials(inputs)
        with step("rewriting", verbose):
            inexact = set(inexact_nodes(model))
            graph = passes.rewritten(model, facts, pack_tokens, will_be_narrowed=narrow is not None)
            padding = packing.rewrite(graph) if pack_tokens else of_blind_queries(graph)
            precision.lower(graph, narrow, tf32)
            model = graph.model
            drop_unused_outputs(model.graph)
            replaced = inexact - set(inexact_nodes(model))
            report.left = [
                Left(str(x.name or x.outputs[0].name), x.op_type, why) for x, why in graph.left().items()
            ]
        # TF32 has the digits of fp16.
        dtypes = [*map(arrays.NUMPY_DTYPES.get, graph.dtypes()), *["float16"] * tf32]
        with step("writing", verbose):
            report.count_nodes(stage.save(files.with_opset_for_bodies(model), external_data, inline=False))
        with step("checking against the source", verbose):
            check_against(source, stage.model, provider, inputs, dtypes, tolerance, padding, replaced, report)
    if verbose:
        print(report, file=sys.stderr)
    return report
