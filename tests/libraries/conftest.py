"""`test_<package>.py` is collected only where that package is installed, as it is by `make test-libraries`."""

import importlib.util
import os
from pathlib import Path

import pytest

collect_ignore = [
    path.name
    for path in Path(__file__).parent.glob("test_*.py")
    if not importlib.util.find_spec(path.stem.removeprefix("test_"))
]

pytest.register_assert_rewrite("tests.libraries.checks")

# No library may report usage or look for a newer version. The libraries read these when they are imported.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)
