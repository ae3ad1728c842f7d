"""Real models from the Hugging Face hub, for tests with the mark `hub`."""

from contextlib import contextmanager

import pytest
import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

is_required = False  # by --require-hub


@contextmanager
def downloading(name):
    """Skips the test if the download fails, or with --require-hub fails it."""
    try:
        yield
    except OSError as error:
        if is_required:
            pytest.fail(f"--require-hub was given, and {name} cannot be downloaded: {error}", pytrace=False)
        pytest.skip(f"{name} cannot be downloaded: {error}")


def pretrained(loader, name):
    with downloading(name):
        return loader.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
