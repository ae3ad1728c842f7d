"""The official client, against real models."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import transformers as hf

from ortops import Encoder, Generator
from ortops.export import export_pretrained
from tests.support import hub
from tests.support.harness import PROVIDERS, each_device
from tests.support.schemas import SCHEMAS
from tests.support.servers import Server

pytestmark = pytest.mark.hub
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


@contextmanager
def served(name, tmp_path, device, *flags):
    with hub.downloading(name):
        hf.AutoConfig.from_pretrained(name)
    export_pretrained(name, tmp_path / "m", "fp32", check=False, verbose=False)
    with Server(tmp_path / "m", *flags, device=device) as server:
        yield server, server.client()
    assert server.process.returncode == 0 and server.is_quiet, server.log


def check_chat(client, generator):
    expected = list(generator.stream(CHAT, 20, logprobs=2))
    text = "".join(piece.text for piece in expected)
    whole = client.chat.completions.create(
        model="m", messages=CHAT, max_completion_tokens=20, logprobs=True, top_logprobs=2
    )
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        generator.statistics.prompt_tokens,
        20,
    )
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == text
    for entry, piece in zip(choice.logprobs.content, expected, strict=True):
        found = [each.logprob for each in (entry, *entry.top_logprobs)]
        assert found == pytest.approx([piece.logprob, *piece.top_logprobs.values()], abs=1e-3)

    with client.chat.completions.stream(
        model="m", messages=CHAT, max_tokens=20, stop=text[30:40], n=2, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert [(x.message.content, x.finish_reason) for x in streamed.choices] == [(text[:30], "stop")] * 2
    assert streamed.usage.prompt_tokens == whole.usage.prompt_tokens


def check_completions(client, generator):
    prompts = ["def fibonacci(n):", "Die Größe von"]
    expected = generator.generate(prompts, 16)
    assert [x.text for x in client.completions.create(model="m", prompt=prompts).choices] == expected
    chunks = client.completions.create(model="m", prompt=generator.text.encode(prompts[0]), stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def check_structured_output(client):
    def answers(schema):
        described = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
        messages = [{"role": "user", "content": "Make up an example, in JSON."}]
        return client.chat.completions.create(
            model="m", messages=messages, response_format=described, n=10, temperature=1, seed=0
        ).choices

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        found = [
            (schema, x) for schema, all in zip(SCHEMAS, pool.map(answers, SCHEMAS), strict=True) for x in all
        ]
    for schema, choice in found:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert len(found) == 100 and len({choice.message.content for _, choice in found}) > 50

    class City(pydantic.BaseModel):
        name: Literal["Paris", "東京"]
        is_capital: bool

    question = [{"role": "user", "content": "What is the capital of France?"}]
    parsed = client.chat.completions.parse(model="m", messages=question, response_format=City)
    assert parsed.choices[0].message.parsed.name == "Paris"


@each_device
def test_smollm2(tmp_path, device):
    with served(hub.SMOLLM, tmp_path, device) as (_, client):
        assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
        generator = Generator(tmp_path / "m", [PROVIDERS[device]])
        check_chat(client, generator)
        check_completions(client, generator)
        check_structured_output(client)
        with pytest.raises(openai.BadRequestError, match="tools needs a chat template with"):
            tool = {"type": "function", "function": {"name": "f"}}
            client.chat.completions.create(model="m", messages=CHAT, tools=[tool])


@each_device
def test_minilm(tmp_path, device):
    texts = ["The sky is blue.", "Größe 東京", ""]
    with served(hub.MINILM, tmp_path, device) as (server, client):
        encoder = Encoder(tmp_path / "m", [PROVIDERS[device]])
        expected = encoder.embed(texts)
        for options in ({}, {"encoding_format": "float", "dimensions": 384}):  # the client's own is base64
            found = client.embeddings.create(model="m", input=texts, **options)
            np.testing.assert_allclose([row.embedding for row in found.data], expected, atol=1e-5)
        assert found.usage.prompt_tokens == sum(encoder.count_tokens(texts)) and encoder.count_tokens(
            [""]
        ) == [2]
        coded = (
            client.embeddings.create(model="m", input=texts[0], encoding_format="base64").data[0].embedding
        )
        np.testing.assert_allclose(np.frombuffer(base64.b64decode(coded), "<f4"), expected[0], atol=1e-5)

        def embedded(text, **options):
            return client.embeddings.create(model="m", input=text, **options).data[0].embedding

        many = [f"word {'and ' * n}{n}" for n in range(40)]
        with ThreadPoolExecutor(20) as pool:
            np.testing.assert_allclose(list(pool.map(embedded, many)), encoder.embed(many), atol=1e-5)
        long = "word " * 300
        np.testing.assert_allclose(
            embedded(long, extra_body={"truncate": True}), encoder.embed(long), atol=1e-5
        )
        for text, options, message in (
            (long, {}, "it has 302 tokens, and the model reads 256"),
            (long * 200, {"extra_body": {"truncate": True}}, "the limit is 262144 bytes"),
            ([1, 2], {}, "Token ids are refused"),
            (["a"] * 2049, {}, "the limit is 2048"),
            ("a", {"dimensions": 64}, "embeddings have 384"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                embedded(text, **options)
        with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
            client.chat.completions.create(model="m", messages=CHAT)
        assert server.request("/v1/rerank", {"query": "a", "documents": ["b"]})[0] == 400


@each_device
def test_a_reranker(tmp_path, device):
    query, texts = "Why is the sky blue?", ["Cats purr.", "Air scatters blue light.", "sky " * 600]
    with served("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path, device, "--truncate") as (server, _):
        logits = Encoder(tmp_path / "m", [PROVIDERS[device]]).score([(query, text) for text in texts])
        body = {"query": query, "documents": [texts[0], {"text": texts[1]}, texts[2]], "top_n": 2}
        results = server.request("/v1/rerank", body)[1]["results"]
        assert server.request("/v1/rerank", body | {"truncate": False})[0] == 400
    assert [result["index"] for result in results] == np.argsort(-logits)[:2].tolist()
    assert results[0]["document"] == {"text": texts[1]}
    assert results[0]["relevance_score"] == pytest.approx(1 / (1 + np.exp(-logits[1])), rel=1e-3)


def wav_bytes(seconds):
    time, file = np.arange(16000 * seconds) / 16000, io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes((8000 * np.sin(2000 * time**2) * np.sin(9 * time)).astype("<i2").tobytes())
    return file.getvalue()


@each_device
def test_whisper(tmp_path, device):
    audio = wav_bytes(3)
    with served("openai/whisper-tiny", tmp_path, device) as (_, client):
        generator = Generator(tmp_path / "m", [PROVIDERS[device]])

        def expected(**options):
            return generator.generate(io.BytesIO(audio), **options)

        def transcript(data=audio, **options):
            return client.audio.transcriptions.create(model="m", file=("a.wav", data), **options)

        text = expected().strip()
        assert text and transcript().text == text
        *deltas, done = transcript(stream=True)
        assert "".join(event.delta for event in deltas) == done.text == text
        assert transcript(response_format="text", language="de") == expected(language="de").strip() + "\n"
        translated = client.audio.translations.create(model="m", file=("a.wav", audio))
        assert translated.text == expected(task="translate").strip()

        segments = expected(return_timestamps=True)
        verbose = transcript(response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.duration, verbose.language) == (3, "english")
        assert [(x.start, x.text) for x in verbose.segments] == [(x.start, x.text) for x in segments]
        assert transcript(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
        assert transcript(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
        for options, message in (
            ({"data": b"#EXTM3U\n#EXTINF:1,\nb.wav\n"}, "file is not a whole WAV file"),
            ({"prompt": "Hello"}, "prompt is not supported"),
            ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities.. is not supported"),
            ({"language": "xx"}, "language is 'xx'"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                transcript(**options)
        with pytest.raises(ValueError, match="prompt 1 is longer than the limit of 35 s"):
            generator.generate(io.BytesIO(wav_bytes(70)), max_audio_seconds=35)
