"""`ortops serve`. Under torchrun rank 0 listens, and the others follow it."""

import os
from argparse import Namespace
from typing import Any

from ortops.arguments import require_integer
from ortops.cli.devices import providers_for
from ortops.server.app import create_app
from ortops.server.guard import is_loopback
from ortops.server.listener import bind, listen

_MODEL_VALUES = ("max_length", "chunk_tokens", "max_batch", "cache_bytes", "kv_cache", "batch_tokens")
_SERVER_VALUES = ("model_name", "max_queue", "client_timeout")
_SWITCHES = {"no_cuda_graph": "cuda_graph", "no_draft": "draft", "no_prefix_reuse": "reuse_prefixes"}


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _model_options(arguments: Namespace) -> dict[str, Any]:
    options = _given(arguments, _MODEL_VALUES)
    options |= {name: False for flag, name in _SWITCHES.items() if getattr(arguments, flag)}
    return options | {"providers": providers_for(arguments.device)}


def main(arguments: Namespace) -> None:
    options = _model_options(arguments)
    if int(os.environ.get("RANK", 0)):
        from ortops.server.worker import follow

        return follow(arguments.folder, options)
    api_key = os.environ.get("ORTOPS_API_KEY") if arguments.api_key is None else arguments.api_key
    with bind(arguments.host, require_integer("--port", arguments.port, 0, 65535)) as bound:
        if api_key is None and not arguments.no_api_key and not is_loopback(bound.getsockname()[0]):
            raise ValueError(
                f"--host {arguments.host} lets other machines use the model: set --api-key or "
                "ORTOPS_API_KEY, or pass --no-api-key if something else guards the port"
            )
        app = create_app(
            arguments.folder,
            api_key=api_key,
            no_api_key=arguments.no_api_key,
            truncate=arguments.truncate,
            **_given(arguments, _SERVER_VALUES),
            **options,
        )
        listen(app, bound)
