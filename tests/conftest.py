import importlib
import importlib.util
import os
from pathlib import Path

# Tests run side by side, one core each.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
NEEDS = {"deepspeed": ("deepspeed",), "liger": ("liger_kernel", "triton")}


def pytest_configure(config):
    """Warnings are errors, but for those in an `expected_warnings.py`."""
    config.addinivalue_line("filterwarnings", "error")
    for path in sorted(TESTS.rglob("expected_warnings.py")):
        name = ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
        for line in importlib.import_module(name).IGNORED:
            config.addinivalue_line("filterwarnings", line)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker, packages in NEEDS.items():
        if item.get_closest_marker(marker) and not all(map(importlib.util.find_spec, packages)):
            pytest.skip(f"needs {' and '.join(packages)}")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run in an empty folder with a fixed seed, and undo what a Trainer leaves in the process."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)
    os.environ.clear()
    os.environ.update(environment)
