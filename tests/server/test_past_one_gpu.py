"""A sharded folder under torchrun, and replicas on Ray Serve."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ortops import Generator
from ortops.export import export_pretrained
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer
from tests.support.harness import PROVIDERS, each_device
from tests.support.ranks import LOCAL
from tests.support.ranks.launch import RANK_DEVICES
from tests.support.schemas import SCHEMAS
from tests.support.servers import ROOT, Server, request_bytes, wait_until

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
PROMPTS = [f"{number} " * number for number in range(1, 13)]
ENDLESS = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True}


def texts_of(server, **fields):
    def text(prompt):
        body = {"prompt": prompt, "max_tokens": 20, "temperature": 0} | fields
        return server.request("/v1/completions", body)[1]["choices"][0]["text"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(text, PROMPTS))


@each_device
def test_two_ranks_give_the_unsharded_answers(tmp_path, device):
    tokenizer = byte_tokenizer()
    model = build("llama", vocab_size=len(tokenizer), max_position_embeddings=2**17, eos_token_id=2)
    for tp in (1, 2):
        export_pretrained(model, tmp_path / str(tp), tp=tp, tokenizer=tokenizer, check=False, verbose=False)
    whole, start = (
        Generator(tmp_path / "1", [PROVIDERS[device]]),
        [*TORCHRUN, "-m", "tests.support.ranks", "ortops"],
    )
    with Server(tmp_path / "2", device=RANK_DEVICES[device], start=start) as server:
        with server.connect() as leaving:
            leaving.sendall(request_bytes("/v1/completions", ENDLESS))
            assert server.request("/v1/completions", {"prompt": [259]})[0] == 400
            assert texts_of(server) == whole.generate(PROMPTS, 20)
            described = {"type": "json_schema", "json_schema": {"schema": SCHEMAS[1]}}
            expected = whole.generate(PROMPTS, 20, 1.0, seed=[3] * 12, json_schema=SCHEMAS[1])
            assert texts_of(server, temperature=1, seed=3, response_format=described) == expected
        wait_until(server.is_idle, 20)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        chat = [{"role": "user", "content": "a"}]
        chunks = server.client().chat.completions.create(
            model="2", messages=chat, max_tokens=200, stream=True, **options
        )
        server.process.terminate()
        assert list(chunks)[-1].usage.completion_tokens == 200
        assert not psutil.wait_procs(processes, 25)[1] and "ortops: error" not in server.log


class _Proxy(Server):
    def __init__(self, folder, ray_folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        ray = {"RAY_TMPDIR": ray_folder, "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
        ray["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # in place of a file in the home folder
        ray["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps Ray on loopback
        command = [
            sys.executable,
            ROOT / "examples/ray_replicas.py",
            folder,
            "--cpu",
            "--port",
            str(self.port),
        ]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=os.environ | LOCAL | ray, stdout=self._log, stderr=self._log
        )

    def workers(self):
        assert self.process.poll() is None, self.log
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [x for x in children if "ortops.server.worker" in x.as_dict(["cmdline"], [])["cmdline"]]


def test_two_replicas_on_ray_serve(tiny):
    pytest.importorskip("ray")
    with (
        tempfile.TemporaryDirectory() as ray_folder,
        _Proxy(tiny, ray_folder) as proxy,
    ):  # its sockets need a short path
        wait_until(lambda: proxy.process.poll() is not None or "is ready at" in proxy.log, 400)
        workers = proxy.workers()
        assert len(workers) == 2
        expected = Generator(tiny, [CPU]).generate(PROMPTS, 20)
        assert texts_of(proxy) == texts_of(proxy) == expected
        chunks = proxy.client().completions.create(
            model="tiny", prompt=PROMPTS[0], max_tokens=20, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
        # Each replica has its own time of creation.
        counts = {proxy.metrics()["generated_tokens_created"] for _ in range(40)}
        assert len(counts) == 2

        with proxy.connect() as leaving:
            leaving.sendall(request_bytes("/v1/completions", ENDLESS | {"stream": True}))
            leaving.recv(1)
        wait_until(lambda: all(proxy.is_idle() for _ in range(20)), 20)
        proxy.process.send_signal(signal.SIGINT)
        wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in workers), 60)
