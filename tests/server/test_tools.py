"""Tool calls and reasoning through the client. The models are random, so grammars and biases steer them."""

import json

import jsonschema
import openai
import pytest
from tokenizers import AddedToken

from ortops.export import export_pretrained
from tests.support.decoders import build, byte_tokenizer
from tests.support.schemas import SCHEMAS, record
from tests.support.servers import Server

TURNS = """{% if tools %}tools: {{ tools | map(attribute="function.name") | join }}{% endif %}
{%- for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %}
    {%- if call.id | length != 9 %}{{ raise_exception("an id has 9 characters") }}{% endif %}
    {%- if call.function.arguments is not mapping %}{{ raise_exception("no mapping") }}{% endif %}
{%- endfor %}{% endfor %}assistant:{% if opens %}<think>\n{% endif %}"""
# What each family's template mentions, and which of that are tokens: added ones, and special ones.
FAMILIES = {
    "qwen": ("<tool_call> </think>", ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "qwen in letters": ("<tool_call> </think>", [], []),
    "llama": ('ipython "parameters"', [], ["<|python_tag|>"]),
    "mistral": ("[TOOL_CALLS]", [], ["[TOOL_CALLS]"]),
    "mistral tagged": ("[TOOL_CALLS] [ARGS]", [], ["[TOOL_CALLS]", "[ARGS]"]),
}
PARAMETERS = {"person": SCHEMAS[0], "size": SCHEMAS[1], "path": SCHEMAS[5]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in PARAMETERS.items()
]
CHAT = [{"role": "user", "content": "Go."}]


def checked_calls(choice):
    assert choice.finish_reason == "tool_calls"
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name])
    return calls


def check_tools(client, options, first_token):
    def choices(**more):
        return client.chat.completions.create(**options | {"tools": TOOLS} | more).choices

    required = choices(tool_choice="required")
    with client.chat.completions.stream(**options, tools=TOOLS, tool_choice="required") as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(checked_calls, streamed)) == list(map(checked_calls, required))
    assert len({name for choice in required for name, _ in checked_calls(choice)}) > 1

    named = {"type": "function", "function": {"name": "size"}}
    assert {tuple(name for name, _ in checked_calls(x)) for x in choices(tool_choice=named)} == {("size",)}
    if first_token:  # strict tools hold under "auto" too
        eager = choices(logit_bias={first_token: 30}, parallel_tool_calls=False)
        assert [len(checked_calls(choice)) for choice in eager] == [1] * len(eager)
    for choice in choices(tool_choice="none", max_tokens=9) + choices(max_tokens=9, logit_bias={"70": 100}):
        assert choice.message.content and not choice.message.tool_calls

    loose = record(a={"type": "string", "pattern": "^(?!x)", "const": "x STOP y"})
    cut = choices(
        tools=[{"function": {"name": "f", "parameters": loose}}], tool_choice="required", stop="STOP"
    )
    assert {choice.finish_reason for choice in cut} == {"stop"}

    answer = required[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "1"} for call in answer.tool_calls]
    assert choices(messages=[*CHAT, answer, *results], max_tokens=1)


def check_reasoning(client, options, tokenizer):
    end, letter = map(str, tokenizer.convert_tokens_to_ids(["</think>", "a"]))
    described = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[0]}}
    options = options | {"extra_body": {"chat_template_kwargs": {"opens": True}}}
    cut = client.chat.completions.create(**options | {"max_tokens": 3}, logit_bias={letter: 100}).choices[0]
    assert (cut.message.reasoning_content, cut.message.content) == ("aaa", "")
    whole = client.chat.completions.create(**options, logit_bias={end: 4}, response_format=described).choices
    for choice in whole:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[0])
    assert any(getattr(choice.message, "reasoning_content", "") for choice in whole)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_calls_come_back_whole_and_valid(tmp_path, family):
    (marks, added, special), tokenizer = FAMILIES[family], byte_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in added])
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.chat_template = f"{{# {marks} #}}" + (
        TURNS if "think" in marks else TURNS.replace("<think>", "")
    )
    model = build("llama", vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=2)
    model.lm_head.weight /= 4  # so that every choice has its chance
    export_pretrained(model, tmp_path / "m", tokenizer=tokenizer, check=False, verbose=False)
    first_token = str(tokenizer.convert_tokens_to_ids((added + special)[0])) if added + special else None
    options = {"model": "m", "messages": CHAT, "n": 6, "temperature": 1, "seed": 0}
    with Server(tmp_path / "m") as server:
        client = server.client()
        if family == "qwen":
            check_reasoning(client, options, tokenizer)
        if "think" in marks:  # the random model would reason at length
            options["logit_bias"] = {str(tokenizer.convert_tokens_to_ids("<think>" if added else "h")): -100}
        check_tools(client, options, first_token)
        with pytest.raises(openai.BadRequestError, match="asks for a tool that is not in tools"):
            client.chat.completions.create(**options, tool_choice="required")
        of_text = {"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}
        with pytest.raises(openai.BadRequestError, match="of the type"):
            client.chat.completions.create(**options, tools=[of_text], tool_choice="required")
