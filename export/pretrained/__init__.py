"""`export_pretrained`: a Hugging Face model as an export folder."""

import dataclasses
import functools
import gc
import json
import logging
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import ortops
from ortops import formats
from ortops.export.built.exporter import adapter_for, write_for_generation
from ortops.export.built.heads import EagleHead
from ortops.export.pretrained.alterations import alterations, require_unaltered_decoder
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.generation_settings import require_whispers_features, unapplied_settings
from ortops.export.pretrained.model import load_model, require_exportable
from ortops.export.pretrained.pipeline import Pipeline, read_pipeline
from ortops.export.pretrained.tokenizer import find_tokenizer
from ortops.export.quantization import samples
from ortops.export.quantization.settings import Quantization, require_quantised
from ortops.export.traced.exporter import Packing
from ortops.export.traced.forward_pass import write_forward_pass
from ortops.formats.generation import TOOL_TEMPLATE_FILE
from ortops.formats.saving import staged
from ortops.progress import step
from ortops.report import Left, Report
from ortops.runtime import arrays

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Their poolers and these heads read the first position only, which packing computes even if it is padding.
_PACKED_MODEL_TYPES = ("bert", "roberta", "distilbert")
_SEQUENCE_HEADS = ("ForSequenceClassification", "ForNextSentencePrediction")

_log = logging.getLogger("ortops")


def export_pretrained(
    model_or_name: torch.nn.Module | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    fused: bool = True,
    tokenizer: Any = None,
    check: bool = True,
    tolerance: float | None = None,
    verbose: bool = True,
    pack_tokens: bool | None = None,
    cache: bool | None = None,
    tp: int = 1,
    calibration: Any = None,
    alpha: float | None = None,
    static_scales: bool = False,
    keep: str | Sequence[str] = (),
    draft: EagleHead | str | os.PathLike[str] | None = None,
) -> Report:
    """Writes folder/model.onnx, with the model's config and tokenizer. Batch and sequence sizes are dynamic.

    `model_or_name` is a transformers model, a hub name or a local folder. `dtype=None` keeps the model's own.
    A model that generates text is written for `ortops.Generator`, and split over `tp` ranks. With
    `cache=False` it is written as any other, for one forward pass.
    `pack_tokens=None` packs a BERT, RoBERTa or DistilBERT whose results at padding go unread: a sequence
    classifier, or an encoder whose checkpoint declares a pooling. `tokenizer` replaces the checkpoint's.
    With `quantize`, `calibration` is a .txt or .jsonl file, a list of texts, or a list of the model's inputs
    by name; the default is a built-in text.
    `draft` is a head for speculative decoding: an `EagleHead`, its folder, or its hub name.
    The other arguments are those of `to_onnx`.
    """
    quantization = Quantization.of(quantize, calibration, alpha, static_scales, keep)
    calibration = samples.load(calibration) if quantization else None
    if dtype is not None and arrays.dtype_name(dtype) not in _DTYPES:
        raise ValueError(f"dtype is {dtype}, expected one of {', '.join(_DTYPES)}")
    if not isinstance(tp, int) or tp < 1:
        raise ValueError(f"tp is {tp!r}, expected a positive integer")
    wanted = None if dtype is None else _DTYPES[arrays.dtype_name(dtype)]
    folder = Path(folder)
    if formats.read_manifest(folder) is None and (folder / "config.json").exists():
        raise FileExistsError(f"{folder} holds a model that ortops did not export: choose another folder")
    if not isinstance(draft, EagleHead | str | os.PathLike | None):
        raise TypeError(f"draft is a {type(draft).__name__}, expected an EagleHead, a folder or a hub name")
    if not isinstance(draft, EagleHead | None):
        with step(f"loading {draft}", verbose):
            draft = EagleHead.from_pretrained(draft)

    with staged(folder / formats.MODEL_FILE) as stage:
        if isinstance(model_or_name, torch.nn.Module):
            model: Any = vars(model_or_name)["_modules"].get("_orig_mod", model_or_name)  # of torch.compile
            require_exportable(model)
            revision = getattr(model.config, "_commit_hash", None)
            checkpoint = Checkpoint(
                os.fspath(model.name_or_path or ""), is_loaded_here=False, revision=revision
            )
            left: list[Left] = []
        else:
            checkpoint = Checkpoint(os.fspath(model_or_name), is_loaded_here=True)
            with step(f"loading {model_or_name}", verbose):
                model, left = load_model(checkpoint, wanted, functools.partial(_needs_cache, cache=cache))
        manifest: dict[str, Any] = {
            "architecture": type(model).__name__,
            "dtype": arrays.dtype_name(wanted or model.dtype),
        }
        options: dict[str, Any] = {"fused": fused, "check": check, "tolerance": tolerance, "verbose": verbose}
        last_check, cached = None, _needs_cache(type(model), cache)
        pipeline, unapplied = read_pipeline(checkpoint, model), {}
        if cached:
            require_unaltered_decoder(model)
            unapplied = unapplied_settings(model)
            if model.config.model_type == "whisper":
                require_whispers_features(checkpoint)
        if tokenizer is None and (cached or model.main_input_name == "input_ids"):
            tokenizer = find_tokenizer(checkpoint, model)
        if quantization:
            quantization.require_possible(model, fused, check)
            if cached and checkpoint.is_loaded_here:
                _move_to_gpu_if_it_fits(model)
            if (wanted or model.dtype) == torch.float32:
                _log.warning("ortops: all but the products stays float32; on a GPU, the dtype fp16 is faster")
            manifest["quantize"] = quantize
            options["quantization"] = quantization, samples.samples_for(model, tokenizer, calibration)
        if cached:
            if pack_tokens:
                raise ValueError("only encoders are packed, and this model generates: leave pack_tokens out")
            report, settings, last_check = write_for_generation(
                stage, model, wanted or model.dtype, tp, tokenizer=tokenizer, draft=draft, **options
            )
            manifest["generation"] = dataclasses.asdict(settings)
        elif draft:
            raise ValueError(
                "draft needs a model that generates, and this is one without a cache: leave it out"
            )
        elif tp > 1:
            raise ValueError(f"tp is {tp}, and only a decoder with a cache can be split")
        else:
            packs_unasked = pack_tokens is None and fused and _leaves_padding_unread(model, pipeline)
            packing: Packing = "if possible" if packs_unasked else bool(pack_tokens)
            report = write_forward_pass(stage, model, wanted, packing, tokenizer, **options)
        if quantization:
            require_quantised(report)
        report.left += left + pipeline.left
        report.unapplied |= unapplied

        model.config.to_json_file(stage.model.with_name("config.json"))
        if tokenizer is not None:
            tokenizer.save_pretrained(stage.model.parent)
            _flatten_chat_templates(stage.model.parent)
        if last_check:
            del model, draft  # if it was loaded here, its weights make room for the export's
            gc.collect()
            torch.cuda.empty_cache()
            with step("checking against eager torch", verbose):
                last_check()
        _write_manifest(stage.model.parent, manifest)

    if verbose:
        print(report, file=sys.stderr)
    return report


def _needs_cache(kind: Any, cache: bool | None) -> bool:
    """Refuses a class that needs one, and has no adapter."""
    if cache is None:
        cache = kind.can_generate()
    if cache:
        adapter_for(kind)
    return bool(cache)


def _move_to_gpu_if_it_fits(model: Any) -> None:
    """Calibrating and rounding a large decoder take minutes on a CPU."""
    needed = 1.2 * sum(weight.nbytes for weight in model.parameters()) + 8e9
    if torch.cuda.is_available() and needed < torch.cuda.mem_get_info()[0]:
        model.to("cuda")


def _leaves_padding_unread(model: Any, pipeline: Pipeline) -> bool:
    """Packing gives zeros there. A user's own class, layer or hook may read any position."""
    kind, config = type(model), model.config
    return (
        config.model_type in _PACKED_MODEL_TYPES
        and kind.__module__.startswith("transformers.")
        and (
            kind.__name__.endswith(_SEQUENCE_HEADS)
            or (model.base_model is model and pipeline.ignores_padding)
        )
        and not config.output_hidden_states
        and not any(alterations(model))
    )


def _flatten_chat_templates(folder: Path) -> None:
    """An export is a flat list of files. Of the further templates, only that for tools is ever chosen."""
    further = folder / "additional_chat_templates"
    if (further / "tool_use.jinja").exists():
        (further / "tool_use.jinja").rename(folder / TOOL_TEMPLATE_FILE)
    shutil.rmtree(further, ignore_errors=True)


def _write_manifest(folder: Path, facts: dict[str, Any]) -> None:
    files = sorted(path.name for path in folder.iterdir())
    manifest = {
        "format_version": formats.VERSION,
        "ortops_version": ortops.__version__,
        **facts,
        "files": files,
        "data_bytes": {name: (folder / name).stat().st_size for name in files if name.endswith(".data")},
    }
    (folder / formats.MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")
