"""The first stage: loads a model, and refuses by name whatever changes its result and would be dropped."""

import functools
import logging
import os
from typing import Any

import torch

from ortops.export.built.families import adapter_for
from ortops.export.built.heads import EagleHead
from ortops.export.deferred import replace_tensors, values_of
from ortops.export.options import Media, Options, Source
from ortops.export.pretrained import pooling
from ortops.export.pretrained.adapter import Adapter, holds_adapter
from ortops.export.pretrained.alterations import require_unaltered_decoder
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.generation_settings import require_whispers_features, unapplied_settings
from ortops.export.pretrained.given_inputs import default_axes, read_examples
from ortops.export.pretrained.merging import has_adapters, merged, without_wrappers
from ortops.export.pretrained.model import Loaded, load_model, require_exportable
from ortops.export.pretrained.pipeline import Pipeline, declares_pooling, read_pipeline
from ortops.export.pretrained.processor import Processor, image_size_for
from ortops.export.pretrained.tokenizer import adapters_tokenizer, find_tokenizer
from ortops.export.quantization import samples
from ortops.export.verify.eager import move_to_gpu
from ortops.export.verify.examples import is_paired
from ortops.progress import step

ModelOrName = torch.nn.Module | str | os.PathLike[str]

_SEQUENCE_HEADS = ("ForSequenceClassification", "ForNextSentencePrediction")

_log = logging.getLogger("ortops")


def load(model_or_name: ModelOrName, options: Options) -> Source:
    # The small inputs first, so that a mistake in one is found at once.
    calibration = samples.load(options.calibration) if options.quantization else []
    draft = _load_draft(options)
    adapter = _find_adapter(model_or_name, options)
    (model, left, imported), checkpoint = _load_model(model_or_name, adapter, options)
    generates = _needs_cache(type(model), options.cache)
    _require_options_fit(generates, options)
    if not generates or model.config.is_encoder_decoder:  # a trace needs the values
        replace_tensors(model, lambda _, x: values_of(x))
    pipeline = read_pipeline(_owner(adapter, checkpoint, "modules.json"), model, generates)
    processor = _owner(adapter, checkpoint, "preprocessor_config.json", "processor_config.json")
    source = Source(
        model=model,
        dtype=options.dtype or model.dtype,
        generates=generates,
        tokenizer=options.tokenizer,
        draft=draft,
        left=left + pipeline.left,
        imported=imported,
        text_settings=pipeline.settings,
    )
    if generates:
        require_unaltered_decoder(model)
        source.unapplied = unapplied_settings(model)
        if model.config.model_type == "whisper":
            require_whispers_features(processor)
    else:
        _prepare_forward_pass(source, processor, pipeline, options)
    if source.tokenizer is None and (generates or _has_text(model)):
        source.tokenizer = (
            adapters_tokenizer(adapter.checkpoint, checkpoint, model)
            if adapter
            else find_tokenizer(checkpoint, model)
        )
    if options.quantization:
        options.quantization.require_possible(model, options.fused)
        if generates and checkpoint.is_loaded_here and torch.cuda.is_available():
            move_to_gpu(model)  # calibrating and rounding a large decoder take minutes on a CPU
        if source.dtype == torch.float32:
            _log.warning("ortops: everything but the GEMMs stays float32; on a GPU, dtype fp16 is faster")
        source.samples = _samples(source, calibration, options)
    return source


def _has_text(model: Any) -> bool:
    return model.main_input_name == "input_ids" or type(model).__name__.endswith("ForCTC")


def _prepare_forward_pass(
    source: Source, checkpoint: Checkpoint, pipeline: Pipeline, options: Options
) -> None:
    """Finds the inputs' forms, and what follows the model."""
    model = source.model
    takes_images = model.main_input_name == "pixel_values" or is_paired(model)
    if takes_images or model.main_input_name != "input_ids" or options.example_inputs is not None:
        processor = Processor.of(checkpoint)
        source.processor_files, size = processor.files, None
        if takes_images and options.example_inputs is None:
            size, left = image_size_for(model, processor)
            source.left += left
        source.media = Media(size, processor.masks_audio())
    if options.example_inputs is not None:
        examples = read_examples(model, options.example_inputs, source.dtype, "example_inputs")
        source.examples = examples, default_axes(model, examples)
        if pipeline.head and not set(pooling.INPUTS[:2]) <= examples[0].keys() <= set(pooling.INPUTS):
            raise ValueError(
                f"example_inputs has {list(examples[0])}, and a model with a pooling takes input_ids and "
                "attention_mask, and at most token_type_ids and position_ids beside them"
            )
    source.unread = _unread_outputs(model, pipeline)
    if pipeline.head:
        source.with_head = pipeline.head.after


def _samples(source: Source, calibration: list[Any], options: Options) -> samples.Samples:
    """Texts and single sequences suit a model with one kind of input. Any other takes whole batches."""
    model = source.model
    if not (source.examples or is_paired(model) or model.main_input_name == "input_values"):
        return samples.samples_for(model, source.tokenizer, calibration)
    if not isinstance(calibration[0], str):
        return samples.Samples.split(read_examples(model, calibration, source.dtype, "calibration"))
    if source.examples and options.calibration is None:
        return samples.Samples.split(source.examples[0])
    raise ValueError(
        f"text cannot calibrate this export of {type(model).__name__}: pass a list of its inputs as "
        "calibration, each a mapping of names to tensors"
    )


def _load_draft(options: Options) -> EagleHead | None:
    if isinstance(options.draft, EagleHead | None):
        return options.draft
    with step(f"loading {options.draft}", options.verbose):
        return EagleHead.from_pretrained(options.draft)


def _find_adapter(model_or_name: ModelOrName, options: Options) -> Adapter | None:
    name = options.adapter
    if name is None and not isinstance(model_or_name, torch.nn.Module):
        name = model_or_name if holds_adapter(Checkpoint(os.fspath(model_or_name), True)) else None
    if name is None:
        return None
    with step(f"loading {name}", options.verbose):
        return Adapter(os.fspath(name))


def _owner(adapter: Adapter | None, base: Checkpoint, *files: str) -> Checkpoint:
    """An adapter's own files replace its base's."""
    return adapter.checkpoint.or_else(base, *files) if adapter else base


def _load_model(
    model_or_name: ModelOrName, adapter: Adapter | None, options: Options
) -> tuple[Loaded, Checkpoint]:
    if isinstance(model_or_name, torch.nn.Module):
        model = _given_model(model_or_name, adapter, options.dtype)
        name, revision = os.fspath(model.name_or_path or ""), getattr(model.config, "_commit_hash", None)
        return Loaded(model, [], []), Checkpoint(name, is_loaded_here=False, revision=revision)
    checkpoint = Checkpoint(os.fspath(model_or_name), is_loaded_here=True)
    if adapter and options.adapter is None:
        checkpoint = adapter.base()
    with step(f"loading {checkpoint.name}", options.verbose):
        needs_cache = functools.partial(_needs_cache, cache=options.cache)
        pooled = not options.cache and declares_pooling(_owner(adapter, checkpoint, "modules.json"))
        quantises = options.quantization is not None
        return load_model(checkpoint, options.dtype, needs_cache, pooled, adapter, quantises), checkpoint


def _given_model(given: torch.nn.Module, adapter: Adapter | None, dtype: torch.dtype | None) -> Any:
    """Itself, or a copy with its own adapters merged, and then `adapter`."""
    model: Any = vars(given)["_modules"].get("_orig_mod", given)  # of torch.compile
    is_adapted = has_adapters(model)
    model = without_wrappers(model) if is_adapted else model
    require_exportable(model)
    if is_adapted:
        model = merged(model, dtype)
    return merged(without_wrappers(adapter.on(model)), dtype) if adapter else model


def _needs_cache(kind: Any, cache: bool | None) -> bool:
    """Refuses a class that needs one, and has no adapter."""
    if cache is None:
        cache = kind.can_generate()
    if cache:
        adapter_for(kind)
    return bool(cache)


def _require_options_fit(generates: bool, options: Options) -> None:
    if generates and options.pack_tokens:
        raise ValueError("only encoders are packed, and this model generates: leave pack_tokens out")
    if generates and (options.example_inputs is not None or options.dynamic_shapes is not None):
        raise ValueError(
            "example_inputs and dynamic_shapes are for a forward pass, and this model generates: "
            "leave them out, or pass cache=False"
        )
    if not generates and options.draft is not None:
        raise ValueError("draft needs a model that generates, and this is one without a cache: leave it out")
    if not generates and options.max_length is not None:
        raise ValueError("max_length needs a model that generates, and this one has no cache: leave it out")
    if not generates and options.tp > 1:
        raise ValueError(f"tp is {options.tp}, and only a decoder with a cache can be split")


def _unread_outputs(model: Any, pipeline: Pipeline) -> tuple[str, ...] | None:
    """For a model whose result is one for each text: the outputs whose padding its callers do not read."""
    if pipeline.head:
        return ("last_hidden_state",)
    return () if type(model).__name__.endswith(_SEQUENCE_HEADS) else None
