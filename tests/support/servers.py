"""`ortops serve` in a process of its own, on a free port of loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.ranks import LOCAL

ROOT = Path(__file__).parents[2]


def wait_until(is_done, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := is_done()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def request_bytes(path, body, size=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size or len(data)}\r\n\r\n"
    return head.encode() + data


class Server:
    def __init__(self, folder, *flags, device="cpu", start=("-m", "ortops"), environment=None, cores=LOCAL):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, *start, "serve", folder, "--port", 0, "--device", device, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | cores | (environment or {}),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self.port = int(wait_until(self._port, 600))

    def _port(self):
        assert self.process.poll() is None, self.log
        return (found := re.search(r"^serving .*:(\d+)/v1$", self.log, re.MULTILINE)) and found[1]

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    @property
    def is_quiet(self):
        """But for the address, and ONNX Runtime's own warnings."""
        return len([line for line in self.log.splitlines() if "[W:onnxruntime" not in line]) == 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=api_key, max_retries=0)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 120)

    def request(self, path, body=None, **headers):
        """The status, and the body, which is parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        with connection.getresponse() as response:
            content, is_json = response.read(), response.getheader("content-type") == "application/json"
        connection.close()
        return response.status, json.loads(content) if is_json else content.decode()

    def metrics(self):
        lines = self.request("/metrics")[1].splitlines()
        pairs = (line.removeprefix("ortops_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def is_idle(self):
        metrics = self.metrics()
        return not any(
            metrics[name] for name in ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        )

    @property
    def worker(self):
        import psutil

        (child,) = psutil.Process(self.process.pid).children()
        return child
