"""How families of models write their reasoning and their tool calls. The chat template shows which."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    start: str
    end: str
    answer_start: str = ""  # of an answer without reasoning


class CallFormat(NamedTuple):
    """Calls are `tag + first`, each `head + arguments + tail` with `between` them, and `last`."""

    tag: str
    first: str
    head: str  # with NAME for the tool's
    tail: str
    between: str | None  # None for a model that makes one call at a time
    last: str


_THOUGHTS = (
    ThoughtFormat("<think>", "</think>"),
    ThoughtFormat("[THINK]", "[/THINK]"),
    ThoughtFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
    ),
)
_OBJECT = '{"name": "NAME", "arguments": '
QWEN = CallFormat("<tool_call>", "\n", _OBJECT, "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = CallFormat("", "", '{"name": "NAME", "parameters": ', "}", None, "")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "[", _OBJECT, "}", ", ", "]")
MISTRAL_TAGGED = CallFormat("[TOOL_CALLS]", "", "NAME[ARGS]", "", "[TOOL_CALLS]", "")
PYTHON_TAG = "<|python_tag|>"  # Llama may start a call with this special token
CALL_ID = "[CALL_ID]"  # some of Mistral's models write one before [ARGS]


def thought_format(template: str) -> ThoughtFormat | None:
    return next((f for f in _THOUGHTS if f.start in template or f.end in template), None)


def call_format(template: str) -> CallFormat | None:
    if "tools" not in template:
        return None
    if QWEN.tag in template:  # the others put XML between these tags
        return None if "<function=" in template or "<arg_key>" in template else QWEN
    if MISTRAL_LIST.tag in template:
        return MISTRAL_TAGGED if "[ARGS]" in template else MISTRAL_LIST
    return LLAMA if "ipython" in template and '"parameters"' in template else None
