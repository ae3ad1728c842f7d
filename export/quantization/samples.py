"""The inputs that a model is calibrated on, and those that it is then measured on."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ortops.export.quantization.texts import DEFAULT_FILE, read_texts, require_characters

Inputs = dict[str, Tensor]  # of one sequence, without padding
Item = TypeVar("Item")

_PASSAGE_CHARACTERS, _PASSAGE_TOKENS, _MOST_PASSAGES = 4000, 1024, 20
_OWN_OPENINGS, _OTHER_OPENINGS = 32, 224
_TEXT_TOKENS, _MOST_TEXTS = 512, 200


class Samples(NamedTuple):
    calibration: list[Any]
    held_out: list[Any]

    @staticmethod
    def split(examples: Sequence[Any]) -> "Samples":
        """Holds out the last, and every fifth before it. A lone example must serve twice."""
        rest = [example for index, example in enumerate(examples, 1 - len(examples)) if index % 5]
        return Samples(rest or list(examples), list(examples[::-5]))

    @property
    def are_apart(self) -> bool:
        return self.calibration[0] is not self.held_out[0]

    def like(self, traced: Inputs) -> "Samples":
        """With just the inputs that a graph has, in its dtypes."""
        calibration, held_out = (
            [{name: inputs[name].to(x.dtype) for name, x in traced.items()} for inputs in part]
            for part in self
        )
        return Samples(calibration, held_out if self.are_apart else calibration)

    def describe(self, count: int, unit: str) -> str:
        relation = "did not see" if self.are_apart else "saw too"
        return f"{count} {unit}{'s' * (count != 1)} that calibration {relation}"


def listed_examples(calibration: Iterable[Any]) -> list[Any]:
    """`to_onnx`'s argument."""
    if isinstance(calibration, str | os.PathLike | Tensor | Mapping):
        kind = type(calibration).__name__
        raise ValueError(f"calibration is a {kind}, expected a list of examples like args")
    if not (examples := list(calibration)):
        raise ValueError("calibration is empty, expected a list of examples like args")
    return examples


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def first_tokens(examples: Sequence[Inputs], vocabulary: int) -> Tensor:
    """[count, 1]: those of a decoder's examples, and an even sample of all tokens.

    The first token becomes an attention sink, with activations unlike any other's. A few passages show too
    few of them, and a sink that rounding spoils harms its whole sequence, or overflows fp16.
    """
    own = [int(inputs["input_ids"][0, 0]) for inputs in examples] * _OWN_OPENINGS
    return torch.tensor(own[:_OWN_OPENINGS] + spread(range(vocabulary), _OTHER_OPENINGS))[:, None]


def _passages(texts: Sequence[str]) -> list[str]:
    """A decoder should see long contexts too, so its texts run together."""
    whole = "\n".join(texts)
    starts = spread(range(0, len(whole), _PASSAGE_CHARACTERS), _MOST_PASSAGES)
    if len(starts) == 1 and len(whole) > _PASSAGE_CHARACTERS // 4:  # enough to hold some out
        starts.append(len(whole) * 4 // 5)
    elif len(starts) > 1 and len(whole) - starts[-1] < _PASSAGE_CHARACTERS // 4:  # too little to measure on
        starts[-1] = (starts[-2] + len(whole)) // 2
    return [
        whole[start:end][:_PASSAGE_CHARACTERS] for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


def _from_texts(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[Inputs]:
    name, config = type(model).__name__, model.config
    if model.main_input_name != "input_ids" or tokenizer is None:
        cause = (
            "has no tokenizer" if model.main_input_name == "input_ids" else f"takes {model.main_input_name}"
        )
        raise ValueError(
            f"{name} {cause}, so text cannot calibrate it: pass export_pretrained a list of its inputs as "
            "calibration, each a mapping of names to tensors"
        )
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    limit = _PASSAGE_TOKENS if is_decoder else _TEXT_TOKENS
    limit = min(limit, tokenizer.model_max_length, getattr(config, "max_position_embeddings", limit))
    tokenizer, found = copy.deepcopy(tokenizer), []  # a call changes the settings that it saves
    for text in _passages(texts) if is_decoder else spread(texts, _MOST_TEXTS):
        ids = torch.tensor(
            [tokenizer(text, truncation=True, max_length=limit)["input_ids"]], dtype=torch.int64
        )
        found.append({"input_ids": ids})
        if config.is_encoder_decoder:  # the decoder repeats the text
            start = getattr(config, "decoder_start_token_id", None) or 0
            found[-1]["decoder_input_ids"] = torch.cat([torch.tensor([[start]]), ids[:, :-1]], 1)
    return found


def _sequences_of(batch: Mapping[str, Any], needed: Sequence[str]) -> list[Inputs]:
    if missing := [name for name in needed if name not in batch]:
        raise ValueError(f"a calibration example has {list(batch)}, and lacks {missing[0]}")
    # Row by row, as a tokenizer that does not pad gives lists of unequal lengths.
    read = (*needed, "token_type_ids", "attention_mask", "decoder_attention_mask")
    tensors = {name: list(map(torch.as_tensor, batch[name])) for name in read if name in batch}
    if flat := [name for name in needed if any(row.ndim == 0 for row in tensors[name])]:
        raise ValueError(f"a calibration example's {flat[0]} has no batch axis")
    found = []
    for row in range(len(tensors[needed[0]])):
        inputs = {name: tensors[name][row] for name in (*needed, "token_type_ids") if name in tensors}
        for name in inputs.keys() & {"input_ids", "token_type_ids", "decoder_input_ids"}:
            mask = tensors.get("decoder_attention_mask" if name.startswith("decoder") else "attention_mask")
            inputs[name] = (inputs[name] if mask is None else inputs[name][mask[row].bool()]).long()
        found.append({name: tensor[None] for name, tensor in inputs.items()})
    return found


def _completed(model: Any, inputs: Inputs) -> Inputs:
    for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        ids, known = inputs[name], model.config.vocab_size
        if (outside := ids[(ids < 0) | (ids >= known)]).numel():
            raise ValueError(f"the calibration has the token {outside[0]}, and the model has {known} tokens")
        if ids.shape[1] > (positions := getattr(model.config, "max_position_embeddings", ids.shape[1])):
            raise ValueError(
                f"a calibration sequence has {ids.shape[1]} tokens, and the model has {positions} positions"
            )
    if "input_ids" in inputs:
        ids = inputs["input_ids"]
        inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids), **inputs}
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()
    }


def load(calibration: Any) -> list[Any]:
    """`export_pretrained`'s argument as a list of texts, or of mappings."""
    if calibration is None or isinstance(calibration, str | os.PathLike):
        return read_texts(DEFAULT_FILE if calibration is None else Path(calibration))
    given: list[Any] = [calibration] if isinstance(calibration, Mapping) else list(calibration)
    if not given or not any(all(isinstance(item, kind) for item in given) for kind in (str, Mapping)):
        raise ValueError(
            "calibration is neither a file, nor a list of texts, nor a list of mappings of inputs"
        )
    if isinstance(given[0], str):
        for number, text in enumerate(given, 1):
            require_characters(text, f"calibration text {number}")
        if not any(given):
            raise ValueError("the calibration has no text")
    return given


def samples_for(model: Any, tokenizer: Any, given: Sequence[Any]) -> Samples:
    """For a Hugging Face model, from what `load` gives."""
    if isinstance(given[0], str):
        found = _from_texts(model, tokenizer, given)
    else:
        needed = [model.main_input_name, *["decoder_input_ids"] * model.config.is_encoder_decoder]
        found = [inputs for batch in given for inputs in _sequences_of(batch, needed)]
    found = [inputs for inputs in found if all(x.shape[1] > 1 for x in inputs.values() if x.ndim == 2)]
    if not found:
        raise ValueError("the calibration has no sequence of two tokens or more")
    return Samples.split([_completed(model, inputs) for inputs in found])
