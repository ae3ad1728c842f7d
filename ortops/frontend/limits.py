"""The limits on a call that a model's positions do not set. docs/generation.md states them."""

# BLOOM and T5 have no last position. Without max_length, this holds for a prompt and for its new tokens.
MOST_TOKENS = 2**16
MOST_SOURCE_TOKENS = 2**14  # T5's position bias grows with the square of this
MOST_GRAMMAR_BYTES = 2**18  # of a JSON schema too

_BYTES_A_TOKEN = 32  # prose has about 4
_SHORT_TEXT, _LONGEST_TEXT = 2**18, 2**23


def require_text_fits(text: str, label: str, most_tokens: int) -> None:
    """Comes before the tokenizer, which takes about a second for each megabyte."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:  # as a command line in another encoding has
        raise ValueError(f"{label} has bytes that are not UTF-8") from None
    if size > (most := min(max(_BYTES_A_TOKEN * most_tokens, _SHORT_TEXT), _LONGEST_TEXT)):
        raise ValueError(
            f"{label} is too long: it has {size} bytes, and the limit is {most} bytes "
            f"and {most_tokens} tokens: shorten it"
        )
