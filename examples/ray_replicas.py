"""Replicas of one export folder behind Ray Serve's proxy, on loopback. Ray starts a failed one anew.

python examples/ray_replicas.py FOLDER --replicas 2
"""

import argparse
import os
from typing import Any

os.environ.setdefault("RAY_AUTH_MODE", "token")  # or anyone who reaches Ray's own ports can run code

from ray import serve

from ortops.server.app import create_app


@serve.deployment(max_ongoing_requests=1024)  # Ray's default of 5 would keep the batch nearly empty
@serve.ingress()
class Replica:
    def __init__(self, folder: str, **options: Any) -> None:
        self._api = create_app(folder, **options)

    def __serve_build_asgi_app__(self) -> Any:
        return self._api

    def check_health(self) -> None:
        self._api.state.model.require_health()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--cpu", action="store_true", help="by default each replica takes a GPU")
    arguments = parser.parse_args()

    resources = {"num_cpus": 0, "num_gpus": 0 if arguments.cpu else 1}
    replicas = Replica.options(num_replicas=arguments.replicas, ray_actor_options=resources)  # type: ignore[attr-defined]
    providers = ["CPUExecutionProvider" if arguments.cpu else "CUDAExecutionProvider"]
    serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
    serve.run(replicas.bind(arguments.folder, providers=providers), blocking=True)
