"""How the server starts, whom it serves, and how it ends."""

import http.client
import os
import signal
import socket
import subprocess
import sys

import openai
import pytest

from ortops.cli import main
from tests.support.harness import each_device
from tests.support.servers import Server, request_bytes, wait_until

ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


def test_a_key_guards_all_but_health(tiny):
    with Server(tiny, "--model-name", "a/b", environment={"ORTOPS_API_KEY": "k3y"}) as server:
        assert server.client("k3y").models.retrieve("a/b").id == "a/b"
        with pytest.raises(openai.AuthenticationError):
            server.client("k3").models.list()
        assert [server.request(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.request("/metrics", Host="a.example", Authorization="Bearer k3y")[0] == 200


def test_bad_flags_and_folders_are_named(tiny, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            ([tiny, "--host", "0.0.0.0"], "set --api-key or ORTOPS_API_KEY, or pass --no-api-key"),
            ([tiny, "--api-key", ""], "the API key is empty"),
            ([tiny, "--port", taken.getsockname()[1]], "Address already in use"),
            ([tiny, "--batch-tokens", 9], "batch_tokens does not apply to a decoder"),
            ([tiny, "--truncate"], "truncate does not apply to a decoder"),
            ([tmp_path], "has no ortops.json"),
        ):
            assert main(["serve", "--port", "0", "--device", "cpu", *map(str, arguments)]) == 1
            (line,) = capfd.readouterr().err.splitlines()
            assert message in line


def test_a_missing_extra_is_named():
    program = "import sys, ortops.cli; sys.modules['uvicorn'] = None; ortops.cli.main(['serve', 'a'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the server needs uvicorn: install ortops with its [serve] extra" in done.stderr


def test_sigterm_lets_running_requests_finish(tiny):
    with Server(tiny) as server:
        worker, options = server.worker, {"stream": True, "stream_options": {"include_usage": True}}
        chunks = server.client().completions.create(**ENDLESS | {"max_tokens": 500}, **options)
        worker.suspend()
        os.killpg(server.process.pid, signal.SIGTERM)  # as systemd does
        with pytest.raises(ConnectionError):
            wait_until(lambda: server.connect().close(), 20)
        worker.resume()
        assert list(chunks)[-1].usage.completion_tokens == 500
        assert server.process.wait(30) == 0 and not worker.is_running()


def test_a_second_ctrl_c_ends_at_once_and_quietly(tiny):
    with Server(tiny) as server:
        _chunks = server.client().completions.create(**ENDLESS, stream=True)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            wait_until(lambda: server.connect().close(), 20)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0 and server.is_quiet


def test_the_worker_ends_with_a_killed_server(tiny):
    with Server(tiny) as server:
        worker, _chunks = server.worker, server.client().completions.create(**ENDLESS, stream=True)
        server.process.kill()
        wait_until(lambda: not worker.is_running() or worker.status() == "zombie", 30)


def check_failure(server, cause, message):
    chunks = server.client().completions.create(**ENDLESS, stream=True)
    cause()
    with pytest.raises(openai.APIError, match=message):
        list(chunks)
    assert server.request("/health")[0] == server.request("/v1/completions", {"prompt": "a"})[0] == 503
    assert server.process.wait(60) == 1 and "ortops: error: the model" in server.log


def test_a_killed_worker_ends_the_server(tiny):
    with Server(tiny) as server:
        check_failure(server, server.worker.kill, "the model's process has ended")


# The worker's steps fail while a file exists. On a GPU, one illegal access breaks them for good.
FAULT = """
import os, sys
if "ortops.server.worker" in sys.orig_argv:
    from ortops.engine.model_runner import ModelRunner
    start = ModelRunner.start

    def failing(self, plan):
        if os.path.exists(os.environ["TRIGGER"]) and self._model.device.gpu is not None:
            import torch
            os.remove(os.environ["TRIGGER"])
            torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
        elif os.path.exists(os.environ["TRIGGER"]) or plan.entries[0].request.prompt_length == 13:
            raise RuntimeError("CUDA has failed")
        return start(self, plan)

    ModelRunner.start = failing
"""


@each_device
def test_only_an_error_that_lasts_ends_the_server(tiny, tmp_path, device):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with Server(
        tiny, device=device, environment={"PYTHONPATH": path, "TRIGGER": str(tmp_path / "t")}
    ) as server:
        assert [server.request("/v1/completions", {"prompt": "a" * size})[0] for size in (13, 12)] == [
            500,
            200,
        ]
        assert server.request("/health")[0] == 200
        check_failure(server, (tmp_path / "t").touch, "the model has failed")


def test_clients_that_stall_are_dropped(tiny):
    flood = {
        "prompt": "a",
        "n": 16,
        "max_tokens": 100_000,
        "ignore_eos": True,
        "logprobs": 20,
        "stream": True,
    }
    with Server(tiny, "--client-timeout", 1) as server:
        silent, in_headers, in_body, deaf = (server.connect() for _ in range(4))
        in_headers.sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
        in_body.sendall(request_bytes("/v1/completions", b"{", 100))
        deaf.sendall(request_bytes("/v1/completions", flood))
        wait_until(lambda: not server.is_idle())
        assert silent.recv(1) == in_headers.recv(1) == b""
        (response := http.client.HTTPResponse(in_body)).begin()
        assert response.status == 408
        wait_until(server.is_idle)
        assert server.metrics()["generated_tokens_total"] < 16 * 100_000
