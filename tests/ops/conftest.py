import ctypes

import pytest
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's


@pytest.fixture(scope="package", autouse=True)
def reuse_large_allocations():
    """glibc maps each large tensor anew, and the page faults take longer than a float64 reference itself."""
    libc = ctypes.CDLL(None)

    def keep_up_to(size):
        libc.mallopt(M_MMAP_THRESHOLD, size)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * size)

    keep_up_to(512 << 20)
    yield
    keep_up_to(32 << 20)  # where glibc's own adjustments end
    libc.malloc_trim(0)


@pytest.fixture(scope="module", autouse=True)
def return_gpu_memory():
    """torch keeps what the references took, and other workers share the GPU."""
    yield
    torch.cuda.empty_cache()
