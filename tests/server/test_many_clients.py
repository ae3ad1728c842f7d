"""A thousand clients at once, of which some leave, stall or send nonsense."""

import asyncio
import contextlib
import json
import random
import re
import resource

import psutil
import pytest

from ortops import Generator
from tests.support.harness import PROVIDERS, each_device
from tests.support.servers import Server, request_bytes, wait_until

CLIENTS, WAVES, PATH = 1000, 4, "/v1/completions"
PROMPTS = [f"{number} " * (1 + number % 9) for number in range(50)]
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


async def read_answer(reader):
    """The status and the body, whose events come without the chunks' sizes."""
    head = await reader.readuntil(b"\r\n\r\n")
    if size := re.search(rb"content-length: (\d+)", head):
        return int(head[9:12]), await reader.readexactly(int(size[1]))
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    return int(head[9:12]), body


async def be_client(port, draw, expected, stalled):
    kind = draw.choice(["whole", "stream", "stream", "stream", "leaves", "stalls", "malformed"])
    index, stream = (
        draw.randrange(len(PROMPTS)),
        kind == "stream" or (kind != "whole" and draw.random() < 0.5),
    )
    body = {"prompt": PROMPTS[index], "temperature": 0, "max_tokens": 12, "stream": stream}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    if kind == "stalls":  # in its headers or its body, or before it reads
        data = request_bytes(PATH, body | {"max_tokens": 50, "user": "u" * 20_000})
        writer.write(data[: draw.choice([0, 20, 10_000, None])])
        return stalled.append(writer)
    with contextlib.closing(writer):
        if kind == "leaves":
            writer.write(request_bytes(PATH, body | ENDLESS))
            await (reader.read(1) if stream else asyncio.sleep(draw.random()))
            return writer.transport.abort()
        if kind == "malformed":
            data = json.dumps(body).encode()
            writer.write(
                request_bytes(
                    PATH, draw.choice([data[:-9], draw.randbytes(9000), data.replace(b"12", b"[]")])
                )
            )
            assert (await read_answer(reader))[0] == 400
            return
        writer.write(request_bytes(PATH, body))
        status, answer = await read_answer(reader)
    parts = re.findall(rb"^data: (\{.*)", answer, re.MULTILINE) if stream else [answer]
    assert (
        status == 200 and "".join(json.loads(part)["choices"][0]["text"] for part in parts) == expected[index]
    )


async def wave(port, seed, expected):
    stalled = []
    await asyncio.gather(
        *(be_client(port, random.Random(f"{seed} {n}"), expected, stalled) for n in range(CLIENTS))
    )
    for writer in stalled:
        writer.transport.abort()


@each_device
def test_the_others_get_right_answers_and_memory_is_flat(tiny, device):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most_files < 2 * CLIENTS:
        pytest.skip("this machine allows too few open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    expected = Generator(tiny, [PROVIDERS[device]]).generate(PROMPTS, 12)
    with Server(tiny, device=device) as server:
        processes, megabytes = [psutil.Process(server.process.pid), server.worker], []
        files = processes[0].num_fds()
        for seed in range(WAVES):
            asyncio.run(wave(server.port, seed, expected))
            wait_until(server.is_idle, 20)
            megabytes.append([process.memory_info().rss >> 20 for process in processes])
        wait_until(lambda: processes[0].num_fds() < files + 20, 20)
    print("MB of the HTTP process and of the worker, after each wave:", megabytes)
    assert all(last - second < 10 for second, last in zip(megabytes[1], megabytes[-1], strict=True)), (
        megabytes
    )
    assert server.is_quiet, server.log
