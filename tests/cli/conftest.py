import json

import pytest

from lightning_forge.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Run a command with `--json`, and return what it printed."""
    pytest.importorskip("jsonargparse")
    monkeypatch.syspath_prepend(".")  # restores `sys.path` afterwards

    def run_command(*arguments):
        capsys.readouterr()
        status = main([*arguments, "--json"])
        result = json.loads(capsys.readouterr().out)
        print(result)  # shown if the test fails
        assert status == (0 if result["passed"] else 1)
        return result

    return run_command
