"""The `lightning-forge` command: export and verify from a checkpoint, and check the installation."""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from lightning_forge.cli.outcome import Outcome
from lightning_forge.cli.parser import parse
from lightning_forge.errors import ForgeError, without_secrets


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status: 0 for success and 1 for failure. Wrong usage exits with 2."""
    command, options = parse(sys.argv[1:] if arguments is None else arguments)
    if os.getcwd() not in sys.path:  # the user's classes, which `python train.py` finds beside the script
        sys.path.insert(0, os.getcwd())
    as_json = options.pop("json")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # whatever the model prints must not mix with the result
            outcome = _run(command, options)
    except Exception as error:
        if not isinstance(error, ForgeError):
            print(without_secrets(traceback.format_exc()), file=sys.stderr)
        message = str(error) if isinstance(error, ForgeError) else without_secrets(f"{type(error).__name__}: {error}")
        print(f"lightning-forge {command}: {message}", file=sys.stderr)
        outcome = Outcome(False, "", {"error": message})
    if as_json:
        print(json.dumps({"passed": outcome.passed, **outcome.data}, indent=1))
    elif outcome.text:
        print(outcome.text)
    return 0 if outcome.passed else 1


def _run(command: str, options: dict[str, Any]) -> Outcome:
    """The commands import torch, which `--help` does not wait for. `doctor` works without Lightning."""
    if command == "doctor":
        from lightning_forge.cli.doctor import doctor

        return doctor()
    from lightning_forge.cli.commands import run

    return run(command, **options)
