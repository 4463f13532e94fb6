import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT

REQUIRED = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))


def test_every_dependency_has_a_lower_bound():
    assert [item.name for item in REQUIRED if not str(item.specifier).startswith(">=")] == []


@pytest.mark.parametrize(
    ("system", "machine", "kernel", "wheel"),
    [
        ("linux", "x86_64", "6.8.0-1021-nvidia", "onnxruntime-gpu"),
        ("win32", "AMD64", "10", "onnxruntime-gpu"),
        ("linux", "aarch64", "6.8.0-1021-nvidia-64k", "onnxruntime-gpu"),
        ("linux", "aarch64", "5.14.0-427.el9.aarch64+64k", "onnxruntime-gpu"),
        ("linux", "aarch64", "6.10.14-linuxkit", "onnxruntime"),
        ("darwin", "arm64", "24.1.0", "onnxruntime"),
        ("win32", "ARM64", "11", "onnxruntime"),
    ],
)
def test_each_machine_gets_exactly_one_onnx_runtime(system, machine, kernel, wheel):
    environment = {"sys_platform": system, "platform_machine": machine, "platform_release": kernel}
    assert [item.name for item in REQUIRED if item.marker and item.marker.evaluate(environment)] == [wheel]
