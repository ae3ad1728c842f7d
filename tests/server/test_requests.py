"""Sampling fields, refusals and limits, on a small random model."""

import json
import time

import openai
import pytest

from ortops import Generator
from ortops.runtime.environment import CPU
from ortops.server import limits
from tests.support.schemas import record
from tests.support.servers import Server, request_bytes, wait_until

CHAT = {"messages": [{"role": "user", "content": "a private word"}]}
ENDLESS = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--max-batch", 4, "--max-queue", 4) as server:
        yield server
    assert "private" not in server.log and "Traceback" not in server.log


@pytest.fixture(scope="module")
def generator(tiny):
    return Generator(tiny, [CPU])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"temperature": 0.7, "top_k": 20}),  # the checkpoint's
        ({"top_p": 0.8, "seed": -1}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 2**64 - 1}),
        ({"temperature": 1.5, "top_k": -1, "min_p": 0.01}, {"temperature": 1.5, "min_p": 0.01}),
        ({"top_p": 0, "logit_bias": {"70": 3}, "stop": None}, {"logit_bias": {70: 3}}),
        (
            {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
            {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        ),
        (
            {"temperature": 0, "logit_bias": {"2": 100}, "min_tokens": 4},
            {"logit_bias": {2: 100}, "min_new_tokens": 4},
        ),
    ],
)
def test_fields_are_the_generators_options(server, generator, fields, options):
    body = {"prompt": ["ab", "c"], "n": 2, "max_tokens": 30, "seed": 7, "echo": False, "user": "u"} | fields
    _, answer = server.request("/v1/completions", body)
    expected = generator.generate(["ab", "ab", "c", "c"], 30, **{"seed": 7} | options)
    assert [choice["text"] for choice in answer["choices"]] == expected
    assert answer["usage"]["prompt_tokens"] == 3


def test_requests_without_a_seed_differ(server):
    assert (
        len({server.request("/v1/completions", {"prompt": "a"})[1]["choices"][0]["text"] for _ in range(4)})
        > 1
    )


def test_a_stream_adds_up_to_the_whole_answer(server):
    client, fields = (
        server.client(),
        {"model": "tiny", "prompt": "ab", "max_tokens": 60, "seed": 1, "logprobs": 3},
    )
    (whole,) = client.completions.create(**fields).choices
    *chunks, last = client.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text
    for name, column in whole.logprobs:
        assert [x for chunk in chunks for x in getattr(chunk.choices[0].logprobs, name)] == column
    assert last.usage.completion_tokens == len(chunks) and whole.logprobs.text_offset[0] == 2
    assert any(token.startswith("bytes:\\x") for token in whole.logprobs.tokens)


def test_offsets_do_not_wait_for_a_stop_string(server):
    body = {"prompt": "ab", "max_tokens": 3, "logprobs": 0, "logit_bias": {"70": 100}, "stop": "dddd!"}
    (choice,) = server.request("/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("ddd", [2, 3, 4])


def test_a_chat_takes_text_parts_and_a_developer(server, generator):
    parts = [{"type": "text", "text": text} for text in "bc"]
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "system", "content": "z"},
        {"role": "user", "content": parts, "name": None},
    ]
    body = b"\xef\xbb\xbf" + json.dumps({"messages": messages, "temperature": 0, "max_tokens": 9}).encode()
    expected = generator.generate(
        [{"role": "system", "content": "a\n\nz"}, {"role": "user", "content": "b\nc"}], 9
    )
    assert server.request("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == expected


def schema_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


IMAGE = {"type": "image_url", "image_url": {"url": "file:///a.png"}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"functions": []}, "functions is not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort has no effect"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "the model reads only text"),
        ({"messages": [{"role": "<s>", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "without a role and a content"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages.0.images is not"),
        ({"tools": [{"function": {"name": "f"}, "strict": True}]}, "tools.0.strict is not"),
        ({"tool_choice": "any"}, '"auto", "none", "required"'),
        ({"stream_options": {"include_usage": "false"}}, "stream_options.include_usage is invalid"),
        (schema_of({}) | {"min_tokens": 9}, "min_tokens bans"),
        (schema_of({"const": 2**60}), "response_format cannot be enforced"),
        ({"messages": []}, "messages is invalid"),
        ({"messages": [{"role": "user", "content": "private " * 20_000}]}, "maximum context length"),
        ({"n": 129}, "n is invalid"),
        ({"n": 9}, "the server holds 8"),
        ({"temperature": "1"}, "temperature is invalid"),
        ({"max_tokens": 0}, "max_tokens is invalid"),
        ({"top_logprobs": 3}, "top_logprobs needs"),
        ({"stop": ["a"] * 17}, "stop is past the limit"),
        ({"stop": [""]}, "strings that are not empty"),
        ({"logit_bias": {"a": 1}}, "logit_bias is invalid"),
        ({"logit_bias": {"259": 1}}, "expected at most 258"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format has schema"),
        (schema_of({"uniqueItems": True}), "response_format cannot be enforced"),
        (schema_of({"title": "a" * 2**18}), "the limit is 262144"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_fields_are_a_400_that_names_them(server, fields, message, stream):
    status, answer = server.request("/v1/chat/completions", CHAT | fields | {"stream": stream})
    assert status == 400 and message in answer["error"]["message"]
    assert list(answer["error"]) == ["message", "type", "param", "code"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "a"', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**5]
    + [
        b'{"prompt": %b}' % x
        for x in (b'""', b"[]", b"[[]]", b"[259]", b"[true]", b'["a", [1]]', b"[1e99]", b"NaN")
    ]
    + [b'{"prompt": [%d]}' % 10**30, b'{"prompt": "a", "echo": true}'],
    ids=lambda body: repr(body[:30]),
)
def test_bad_bodies_are_a_400(server, body):
    status, answer = server.request("/v1/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_other_errors_have_openais_shape(server):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.client().completions.create(model="gpt-4o", prompt="a")
    for path, status in (("/v1/responses", 404), ("/docs", 404), ("/v1/completions", 405)):
        found, answer = server.request(path)
        assert found == status and path in answer["error"]["message"]
    assert (
        server.request("/v1/audio/transcriptions", b"a", **{"Content-Type": "multipart/form-data"})[0] == 400
    )


def test_an_error_in_a_stream_is_raised_by_the_client(server):
    endless = record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"$ref": "#/$defs/a"}}}
    chunks = server.client().completions.create(
        model="tiny", prompt="a", stream=True, extra_body=schema_of(endless)
    )
    with pytest.raises(openai.APIError, match="response_format cannot be enforced"):
        list(chunks)


def test_large_bodies_and_headers_are_refused_before_their_end(server):
    chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n" % 2**30
    for data, status in (
        (request_bytes("/v1/completions", b"", limits.MOST_JSON_BYTES + 1), b" 413 "),
        (request_bytes("/v1/audio/transcriptions", b"", limits.MOST_UPLOAD_BYTES + 1), b" 413 "),
        (chunked + b" " * (limits.MOST_JSON_BYTES + 1), b" 413 "),
        (b"GET /health HTTP/1.1\r\nLong: " + b"a" * limits.MOST_HEADER_BYTES, b" 400 "),
    ):
        with server.connect() as connection:
            connection.sendall(data)
            assert status in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_clients_that_leave_free_it(server, stream):
    with server.connect() as connection:
        connection.sendall(request_bytes("/v1/completions", ENDLESS | {"n": 8, "stream": stream}))
        wait_until(lambda: server.metrics()["requests_running"] == 4)
        metrics, start = server.metrics(), time.monotonic()
        assert metrics["requests_waiting"] == 4 and metrics["kv_cache_usage_ratio"] > 0
        assert server.request("/v1/completions", {"prompt": "a"})[0] == 429 and time.monotonic() - start < 2
    wait_until(server.is_idle, 10)
    assert server.request("/v1/completions", {"prompt": "a", "n": 8})[0] == 200


def test_metrics_count_tokens_and_times(server):
    body, before = {"prompt": "a" * 130, "max_tokens": 5, "ignore_eos": True}, server.metrics()
    usages = [server.request("/v1/completions", body)[1]["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert [added[f"{name}_tokens_total"] for name in ("prompt", "cached_prompt", "generated")] == [
        260,
        128,
        10,
    ]
    assert [added[f"time_{name}_seconds_count"] for name in ("to_first_token", "between_tokens")] == [2, 8]
    assert added["time_between_tokens_seconds_sum"] > 0 and added['responses_total{status="200"}'] == 3


def test_without_a_key_only_this_machine_is_served(server):
    for headers in ({"Host": "a.example:8000"}, {"Origin": "https://a.example"}, {"Origin": "null"}):
        assert server.request("/v1/completions", {"prompt": "a"}, **headers)[0] == 403
    assert server.request("/v1/models", Host="[::1]:8000", Origin="http://localhost:3000")[0] == 200
