"""The OpenAI API on `Generator` and `Encoder`. docs/serving.md describes it."""

from importlib.util import find_spec

_NEEDED = ("fastapi", "uvicorn", "uvloop", "httptools", "python_multipart", "prometheus_client", "llguidance")

if _missing := [name for name in _NEEDED if not find_spec(name)]:
    raise ImportError(f"the server needs {', '.join(_missing)}: install ortops with its [serve] extra")
