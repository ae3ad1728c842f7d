import os

import pytest
import torch

from tests.harness import gpu_problems

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the CUDA tests where they would be skipped"
    )


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    problems = gpu_problems()
    if problems and item.config.getoption("--require-gpu"):
        pytest.fail(f"--require-gpu was given, and {problems[0]}", pytrace=False)
    if problems:
        pytest.skip(problems[0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
