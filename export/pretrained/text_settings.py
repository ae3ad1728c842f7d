"""How a text becomes a forward pass's inputs, for `ortops.Encoder`."""

import re
from collections.abc import Sequence

from ortops.export.options import Source
from ortops.formats.encoding import Settings

_NO_LIMIT = 10**9  # a tokenizer without one says 1e30


def text_settings(source: Source, ranges: Sequence[str]) -> Settings | None:
    """`ranges` are the conditions that the file enforces."""
    model, tokenizer = source.model, source.tokenizer
    config = model.config.get_text_config()
    if model.main_input_name != "input_ids" or not hasattr(tokenizer, "model_max_length"):
        return None
    vocab_size = getattr(config, "vocab_size", None) or len(tokenizer)
    # A decoder's classifier finds its last token by the config's padding.
    pads = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)

    own = dict(source.text_settings)
    limits = [own.pop("max_seq_length", None)]
    if limits == [None]:
        limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
    # RoBERTa has fewer positions for tokens than its config says.
    limits += [int(found[1]) for text in ranges if (found := re.match(r"sequence <= (\d+)\b", text))]
    if any(getattr(part, "summary_type", "first") != "first" for part in model.modules()):
        own.setdefault("obstacle", "its classifier would read the padding on a text's right (summary_type)")
    return Settings(
        vocab_size=vocab_size,
        pad_token_id=next(id for id in pads if isinstance(id, int) and 0 <= id < vocab_size),
        token_types="token_type_ids" in tokenizer.model_input_names,
        max_seq_length=min((int(x) for x in limits if x and 0 < x < _NO_LIMIT), default=None),
        truncation_side=tokenizer.truncation_side,
        **own,
    )
