"""Reasoning, content and tool calls, from texts in each family's format."""

import itertools
import random

import pytest

from ortops.server import chat_formats
from ortops.server.answer_parser import AnswerParser, Calls
from ortops.server.chat_formats import LLAMA, MISTRAL_LIST, MISTRAL_TAGGED, QWEN, call_format, thought_format
from tests.support.text_cases import hub_tokenizer

THINK, MISTRAL_THINK, HARMONY = chat_formats._THOUGHTS
ARGUMENTS = '{"city": "Zürich }\\"] </tool_call>", "days": [1, {"a": "\\\\"}]}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
PARSED = [("call", "weather"), ("arguments", ARGUMENTS)]
BARE = [("call", "now"), ("arguments", "{}")]


def parsed(pieces, thought, is_in_thought, form):
    parser, joined = AnswerParser(thought, is_in_thought, form and Calls(form, {"weather", "now"}, True)), []
    for place, piece in enumerate(pieces, 1):
        for kind, text in parser.add(piece, place == len(pieces)):
            if joined and kind == joined[-1][0] != "call":
                text = joined.pop()[1] + text
            joined.append((kind, text))
    return joined


def parsed_at_any_cuts(text, thought=None, form=None, is_in_thought=False):
    draw, whole = random.Random(0), parsed([text], thought, is_in_thought, form)
    assert parsed([*text, ""], thought, is_in_thought, form) == whole, text
    for _ in range(5):
        cuts = [0, *sorted(draw.choices(range(len(text) + 1), k=6)), len(text)]
        assert parsed([text[a:b] for a, b in itertools.pairwise(cuts)], thought, is_in_thought, form) == whole
    return whole


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (QWEN, f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n", PARSED * 2),
        (QWEN, f"Let me see.\n\n<tool_call>{CALL}</tool_call>", [("content", "Let me see."), *PARSED]),
        (QWEN, f"<tool_call>{CALL}</tool_call> Done <b>", [*PARSED, ("content", "Done <b>")]),
        (QWEN, f"<tool_call>{CALL[:-1]}\n</tool_call><tool_call>{CALL}", PARSED * 2),
        (QWEN, '<tool_call>{"arguments": {}, "name": "now"}</tool_call>', BARE),
        (QWEN, '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', BARE),
        (QWEN, '<tool_call>{"name": "now", "arguments": {"a', [("call", "now"), ("arguments", '{"a')]),
        (QWEN, "Write <tool_call> to call, or <tool_call>{1}", None),
        (QWEN, "a < b <tool_c", None),
        (LLAMA, CALL.replace("arguments", "parameters"), PARSED),
        (LLAMA, f' {{"name": "now"}}; {CALL}', BARE + PARSED),
        (LLAMA, '{"type": "function", "name": "now", "parameters": {}}', BARE),
        (LLAMA, '{"name": "Ada", "parameters": {}}', None),
        (LLAMA, '{"name": "now", "age": 3}', None),
        (LLAMA, f"[1] is {CALL}", None),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}, {CALL}]', PARSED * 2),
        (
            MISTRAL_TAGGED,
            f"Yes[TOOL_CALLS]now[ARGS]{{}}[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
            [("content", "Yes"), *BARE, *PARSED],
        ),
        (MISTRAL_TAGGED, "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", BARE),
    ],
)
def test_tool_calls(form, text, expected):
    assert parsed_at_any_cuts(text, form=form) == (expected or [("content", text)])


@pytest.mark.parametrize(
    ("thought", "text", "reasoning", "content"),
    [
        (THINK, "\n<think>\nIs 1 < 2?\n</think>\n\nYes </think> \n", "Is 1 < 2?", "Yes </think> \n"),
        (THINK, "<think>\n\n</think>\n\nYes", "", "Yes"),
        (THINK, "<think>Cut </thi", "Cut </thi", ""),
        (THINK, " <thin ice, <think>", "", " <thin ice, <think>"),
        (MISTRAL_THINK, "[THINK]So[/THINK]Yes", "So", "Yes"),
        (HARMONY, f"{HARMONY.start}So{HARMONY.end}Yes", "So", "Yes"),
        (HARMONY, f"{HARMONY.answer_start}Yes", "", "Yes"),
    ],
)
def test_reasoning(thought, text, reasoning, content):
    expected = [(kind, part) for kind, part in (("reasoning", reasoning), ("content", content)) if part]
    assert parsed_at_any_cuts(text, thought) == expected


def test_json_that_only_names_a_tool_is_the_answer_to_a_response_format():
    parser = AnswerParser(None, False, Calls(LLAMA, {"now"}, follow_text=False))
    assert parser.add('{"name": "now"}', True) == [("content", '{"name": "now"}')]


def test_a_call_in_the_reasoning_is_none():
    text = f"<tool_call>{CALL}</think><tool_call>{CALL}"
    expected = [("reasoning", f"<tool_call>{CALL}"), *PARSED]
    assert parsed_at_any_cuts(text, THINK, QWEN, is_in_thought=True) == expected


@pytest.mark.parametrize("form", [QWEN, LLAMA, MISTRAL_LIST, MISTRAL_TAGGED])
def test_any_text_parses_alike_however_it_is_cut(form):
    parts = [
        CALL,
        CALL[:20],
        CALL[20:],
        '{"name": "now"}',
        "now[ARGS]",
        *THINK,
        form.tag,
        form.tag,
        form.last,
    ]
    draw, parts = random.Random(0), [*parts, *'{}[]<", \n;a\\']
    for _ in range(500):
        parsed_at_any_cuts("".join(draw.choices(parts, k=draw.randint(1, 9))), THINK, form)


@pytest.mark.hub
def test_a_real_template_shows_its_formats():
    template = hub_tokenizer("HuggingFaceTB/SmolLM3-3B").chat_template
    assert (thought_format(template), call_format(template)) == (THINK, QWEN)
    assert call_format(template + "<function=") is None
