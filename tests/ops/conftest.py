import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def return_gpu_memory():
    """torch keeps what the references took, and other workers share the GPU."""
    yield
    torch.cuda.empty_cache()
