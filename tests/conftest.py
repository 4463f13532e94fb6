import functools
import gc
import importlib
import importlib.util
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

# Tests run side by side, one core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

from tests import hostcuda

if os.environ.get("HOSTCUDA") and not hostcuda.why_unavailable():
    hostcuda.activate()

import pytest
import torch

from tests.s3 import s3, s3_server  # noqa: F401

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
    settings.load_profile("seeded")

# pytest gives a handler to each logger that does not propagate, and torch would then print every graph for this one.
structured_traces = logging.getLogger("torch.__trace")
structured_traces.handlers, structured_traces.propagate = [], True

TESTS = Path(__file__).parent
NEEDS = {"deepspeed": ("deepspeed",), "liger": ("liger_kernel", "triton")}
OPTIONAL = {"accelerate", "einops", "hypothesis", "jsonargparse", "peft", "rich", "sklearn", "transformers"}
# A GPU test with one of these markers needs more than the stand-in has.
BEYOND_THE_STAND_IN = ("real_gpu", "cuda_provider", "inductor", "distributed", *NEEDS)
NO_TORCHSCRIPT = re.compile(r"has no TorchScript any more|'torch.jit' has no attribute")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "Has no effect without pytest-timeout.")


def pytest_configure(config):
    """Warnings are errors, but for those in an `expected_warnings.py`."""
    config.addinivalue_line("filterwarnings", "error")
    for path in sorted(TESTS.rglob("expected_warnings.py")):
        name = ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
        for line in importlib.import_module(name).IGNORED:
            config.addinivalue_line("filterwarnings", line)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a file that imports a missing optional package, so that the others still run."""
    report = yield
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", report.longreprtext)
    if report.failed and missing and missing[1] in OPTIONAL:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"needs {error.name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """On a torch without TorchScript, skip the tests that turn out to need it."""
    report = yield
    is_missing = report.failed and not hasattr(torch.jit, "trace")
    if is_missing and NO_TORCHSCRIPT.search(report.longreprtext + report.capstdout):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs TorchScript")
    return report


@functools.cache
def has_cuda_provider():
    """Whether ONNX Runtime can use the GPU. Asked in another process, since loading its libraries cannot be undone."""
    if hostcuda.is_active() or not torch.cuda.is_available():
        return False
    probe = (
        "import torch, onnxruntime as ort, onnxruntime.datasets as data;"
        "session = ort.InferenceSession(data.get_example('sigmoid.onnx'), providers=['CUDAExecutionProvider']);"
        "assert session.get_providers()[0] == 'CUDAExecutionProvider'"
    )
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def reason_to_skip(markers):
    for marker, packages in NEEDS.items():
        if marker in markers and not all(map(importlib.util.find_spec, packages)):
            return f"needs {' and '.join(packages)}"
    if "gpu" not in markers:
        return None
    if not torch.cuda.is_available():
        return (os.environ.get("HOSTCUDA") and hostcuda.why_unavailable()) or "needs a CUDA device"
    if hostcuda.is_active() and markers.intersection(BEYOND_THE_STAND_IN):
        return "needs a real GPU, not the stand-in"
    if "cuda_provider" in markers and not has_cuda_provider():
        return "needs ONNX Runtime's CUDA provider"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"two_ranks", "four_ranks"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.distributed)
        if item.get_closest_marker("real_gpu") or item.get_closest_marker("cuda_provider"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not has_cuda_provider():
            item.add_marker(pytest.mark.filterwarnings("ignore:.*on the CPU.*(CUDA provider|CPU wheel)"))


def pytest_collection_finish():
    gc.freeze()  # every export collects garbage, and would search all the imported libraries for it


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if reason := reason_to_skip({marker.name for marker in item.iter_markers()}):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run in an empty folder with a fixed seed, and undo what a Trainer leaves in the process."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    if torch.cuda.is_initialized():
        torch.cuda.set_device(0)
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(params=["cpu", CUDA])
def accelerator(request, monkeypatch):
    """Run the test on the CPU and on one GPU. `make_trainer` follows it."""
    monkeypatch.setenv("TEST_ACCELERATOR", request.param)
    return request.param


@pytest.fixture
def device(accelerator):
    """The device of `accelerator`."""
    return torch.device("cuda", 0) if accelerator == "cuda" else torch.device("cpu")
