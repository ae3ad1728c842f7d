"""`export_pretrained`: a Hugging Face model as an export folder."""

import dataclasses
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
from ortops import arrays, environment, formats
from ortops.export.forward_pass import Packing, write_forward_pass
from ortops.export.generation import adapter_for, write_for_generation
from ortops.export.heads import EagleHead
from ortops.export.quantization import samples
from ortops.export.quantization.settings import Quantization, require_quantised
from ortops.progress import step
from ortops.report import Report
from ortops.saving import staged

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
# Their heads read the first token, or each token on its own, so nothing depends on results at padding.
_PACKED_MODEL_TYPES = ("bert", "roberta", "distilbert")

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
    `pack_tokens=None` packs BERT, RoBERTa and DistilBERT. With `quantize`, `calibration` is a .txt or .jsonl
    file, a list of texts, or a list of the model's inputs by name; the default is a built-in text.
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
            if not hasattr(model_or_name, "main_input_name"):
                raise TypeError(f"{type(model_or_name).__name__} is not a transformers model: use to_onnx")
            model: Any = model_or_name
        else:
            with step(f"loading {model_or_name}", verbose):
                model = _load(os.fspath(model_or_name), wanted, cache)
        manifest: dict[str, Any] = {
            "architecture": type(model).__name__,
            "dtype": arrays.dtype_name(wanted or model.dtype),
        }
        options: dict[str, Any] = {"fused": fused, "check": check, "tolerance": tolerance, "verbose": verbose}
        last_check, cached = None, _needs_cache(type(model), cache)
        if tokenizer is None and (cached or model.main_input_name == "input_ids"):
            tokenizer = _find_tokenizer(model.name_or_path)
        if quantization:
            quantization.require_possible(model, fused, check)
            if cached and model is not model_or_name:
                _move_to_gpu_if_it_fits(model)
            if (wanted or model.dtype) == torch.float32:
                _log.warning("ortops: all but the products stays float32; on a GPU, the dtype fp16 is faster")
            manifest["quantize"] = quantize
            options["quantization"] = quantization, samples.samples_for(model, tokenizer, calibration)
        if cached:
            if pack_tokens:
                raise ValueError("pack_tokens came for a decoder with a cache, and only encoders are packed")
            report, settings, last_check = write_for_generation(
                stage, model, wanted or model.dtype, tp, tokenizer=tokenizer, draft=draft, **options
            )
            manifest["generation"] = dataclasses.asdict(settings)
        elif draft:
            raise ValueError("draft came for a model without a cache, and only one that generates can use it")
        elif tp > 1:
            raise ValueError(f"tp is {tp}, and only a decoder with a cache can be split")
        else:
            packs_unasked = pack_tokens is None and fused and _is_safe_to_pack(model)
            packing: Packing = "if possible" if packs_unasked else bool(pack_tokens)
            report = write_forward_pass(stage, model, wanted, packing, tokenizer, **options)
        if quantization:
            require_quantised(report)

        model.config.to_json_file(stage.model.with_name("config.json"))
        if tokenizer is not None:
            tokenizer.save_pretrained(stage.model.parent)
            # An export is a flat list of files, and only the default template is used.
            shutil.rmtree(stage.model.with_name("additional_chat_templates"), ignore_errors=True)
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


def _is_safe_to_pack(model: Any) -> bool:
    """A user's own head or hook may read any position."""
    code = (
        part
        for module in model.modules()
        for part in (
            type(module),
            module.forward,
            *module._forward_hooks.values(),
            *module._forward_pre_hooks.values(),
        )
    )
    return model.config.model_type in _PACKED_MODEL_TYPES and all(
        str(getattr(part, "__module__", "")).startswith(("transformers.", "torch.")) for part in code
    )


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


def _load(name: str, dtype: torch.dtype | None, cache: bool | None) -> Any:
    """The class that the checkpoint names, but the bare encoder in place of a pretraining head."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is not a transformers model in a folder or on the hub: {reason}") from error
    named = (config.architectures or [""])[0]
    is_known_task = hasattr(transformers, named) and not named.endswith(_PRETRAINING_HEADS)
    loader = getattr(transformers, named) if is_known_task else transformers.AutoModel
    if is_known_task:
        _needs_cache(loader, cache)  # before the weights are fetched
    if dtype is None and config.dtype == torch.bfloat16 and environment.cuda_problems():
        _log.warning("ortops: exporting in float32, as bfloat16 needs a GPU; set dtype to keep bfloat16")
        dtype = torch.float32
    model, loading = loader.from_pretrained(name, dtype=dtype or "auto", output_loading_info=True)

    # transformers fills missing weights with random numbers.
    missing = sorted(loading["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing:
        raise ValueError(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}"
        )
    return model


def _find_tokenizer(source: str) -> Any:
    import transformers

    def has(file: str) -> bool:
        try:
            return bool(transformers.utils.cached_file(source, file))
        except OSError:
            return False

    # Without its files, AutoTokenizer makes an empty tokenizer.
    if source and any(map(has, ("tokenizer.json", "tokenizer_config.json", "vocab.txt"))):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return None
