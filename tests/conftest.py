import contextlib
import fcntl
import gc
import os
from pathlib import Path

import onnxruntime as ort
import pytest
import torch

from ortops.export import deferred
from tests.support import heap, hub, quick_exports
from tests.support.harness import gpu_problems, has_fp8_gemms


def share_the_cores():
    """By default each session has a thread for every core, and those spin while other workers wait."""
    open_session = ort.InferenceSession.__init__

    def with_two_threads(self, model, sess_options=None, *arguments, **keywords):
        options = sess_options or ort.SessionOptions()
        if not options.intra_op_num_threads:
            options.intra_op_num_threads = 2  # so that the CPU kernels still divide their work
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        open_session(self, model, options, *arguments, **keywords)

    ort.InferenceSession.__init__ = with_two_threads
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the CUDA tests where they would be skipped"
    )
    parser.addoption(
        "--require-hub", action="store_true", help="fail the tests whose model cannot be downloaded"
    )


def pytest_configure(config):
    hub.is_required = config.getoption("--require-hub")
    if "PYTEST_XDIST_WORKER" in os.environ:
        share_the_cores()
    elif config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the workers' numpy
    quick_exports.install()
    heap.tune()
    deferred._TRIM_BYTES = 2**30  # test_export_memory.py has the real one, in a process of its own


def pytest_collectstart():
    """A module's constants and parameters are drawn when it is imported, before any fixture runs."""
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


def pytest_collection_modifyitems(items):
    """The generic path makes a difference only where our CUDA kernels run."""

    def is_repeat(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        runs_kernels = item.get_closest_marker("gpu") and given.get("backend") != "body-cuda"
        return given.get("gpu_path") == "generic" and not runs_kernels

    items[:] = [item for item in items if not is_repeat(item)]
    items.sort(key=lambda item: bool(item.get_closest_marker("whole_gpu")))  # they wait for the others


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    problems = gpu_problems()
    if problems and item.config.getoption("--require-gpu"):
        pytest.fail(f"--require-gpu was given, and {problems[0]}", pytrace=False)
    if problems:
        pytest.skip(problems[0])


@contextlib.contextmanager
def turn_on_the_gpu(config, is_alone):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        yield
        return
    with (Path(config.option.basetemp).parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Shared fixtures use the GPU too, and so does an export's check in a test without the marker."""
    if gpu_problems():
        result = yield
        heap.freeze_survivors()  # not on a GPU, where a frozen cycle could keep its memory
        return result
    is_alone = item.get_closest_marker("gpu") and item.get_closest_marker("whole_gpu")
    with turn_on_the_gpu(item.config, is_alone):
        if not is_alone:
            return (yield)
        gc.collect()  # or an earlier test's session could be freed while this one measures
        torch.cuda.empty_cache()
        result = yield
        torch.cuda.empty_cache()
        return result


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture is made before `seeded` runs, so its weights would depend on the test before it."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["native", "generic"])
def gpu_path(request, monkeypatch):
    monkeypatch.setenv("ORTOPS_GENERIC_KERNELS", str(int(request.param == "generic")))
    return request.param


@pytest.fixture
def fp8_gemms(request):
    """Skips the GPU cases that have fp8 in their names, where it cannot be multiplied."""
    in_fp8 = "fp8" in request.node.name or "float8" in request.node.name
    if in_fp8 and request.node.get_closest_marker("gpu") and not has_fp8_gemms():
        pytest.skip("needs fp8 GEMMs")
