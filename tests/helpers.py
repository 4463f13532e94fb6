"""Helpers for tests in every folder."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl

ROOT = Path(__file__).parent.parent


def make_trainer(*callbacks, namespace=pl, **arguments):
    """A real Trainer that is quiet, runs one epoch and writes nothing unless asked.

    It runs on the CPU, or where the `accelerator` fixture says.
    """
    defaults = {
        "accelerator": os.environ.get("TEST_ACCELERATOR", "cpu"),
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return namespace.Trainer(callbacks=list(callbacks), **(defaults | arguments))


def child_environment(**variables):
    """The environment for a child process that can import `tests`."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def run_python(*arguments, check=True, timeout=500, **variables):
    """Run a fresh interpreter, and fail the test with its output if it fails."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=child_environment(**variables))
    if check:
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done
