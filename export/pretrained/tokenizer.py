"""The tokenizer that belongs to a model."""

from typing import Any

from ortops.export.pretrained.checkpoint import Checkpoint

_TEXT_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_CURE = "pass the model's own tokenizer to export_pretrained, as tokenizer="


def find_tokenizer(checkpoint: Checkpoint, model: Any, cure: str = _CURE) -> Any:
    """The checkpoint's, or None if it has none."""
    import transformers

    # Without its files, AutoTokenizer makes an empty tokenizer.
    if not any(map(checkpoint.find, ("tokenizer.json", "tokenizer_config.json", "vocab.txt"))):
        return None
    own_code = checkpoint.read("tokenizer_config.json").get("auto_map") or ()
    if "AutoTokenizer" in own_code or (own_code and isinstance(own_code, list)):
        raise ValueError(
            f"the tokenizer of {checkpoint.name} is remote code (auto_map in tokenizer_config.json), which "
            f"ortops does not run, and transformers' own class may give other tokens: {cure}"
        )
    with checkpoint.in_utf8(*_TEXT_FILES) as readable:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            readable, revision=checkpoint.revision, trust_remote_code=False
        )

    # Many embeddings are padded beyond their tokenizer, so the checkpoint's size is what shows a change.
    saved, size = checkpoint.read("config.json").get("vocab_size"), getattr(model.config, "vocab_size", None)
    if saved and size not in (saved, len(tokenizer)):
        raise ValueError(
            f"the model has {size} token embeddings, as after resize_token_embeddings, but {checkpoint.name} "
            f"has {saved}, and a tokenizer of {len(tokenizer)} that would lack any added tokens: {cure}"
        )
    return tokenizer


def adapters_tokenizer(adapter: Checkpoint, base: Checkpoint, model: Any) -> Any:
    """The adapter's own, or else its base's."""
    if (tokenizer := find_tokenizer(adapter, model)) is None:
        return find_tokenizer(base, model, f"save the adapter's tokenizer in {adapter.name}, or {_CURE}")
    size = getattr(model.config, "vocab_size", len(tokenizer))
    if len(tokenizer) > size and len(tokenizer) > len(find_tokenizer(base, model) or ()):
        raise ValueError(
            f"the tokenizer of {adapter.name} has {len(tokenizer)} tokens, and the model has embeddings for "
            f"{size}: save the adapter with save_embedding_layers=True"
        )
    return tokenizer
