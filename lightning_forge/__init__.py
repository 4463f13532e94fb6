"""PyTorch Lightning callbacks that build, compile and export a model, and match eager PyTorch or say why not."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from lightning_forge._version import __version__ as __version__


def _started_as_command() -> bool:
    """Whether this process is `lightning-forge ...` or `python -m lightning_forge ...`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still importing the module that it was asked to run
        return sys.orig_argv[-len(sys.argv) :][:1] == [__name__]
    return os.path.basename(program).removesuffix(".exe") == "lightning-forge"


if TYPE_CHECKING:
    from lightning_forge._api import *  # noqa: F403
    from lightning_forge.cli.forge_cli import ForgeCLI as ForgeCLI
else:
    # torch and Lightning take seconds to import, and the command needs neither for `--help` or a mistyped option.
    if not _started_as_command():
        from lightning_forge._api import *  # noqa: F403
        from lightning_forge._api import __all__

        __all__ += ["ForgeCLI"]

    def __getattr__(name: str) -> Any:
        # Importing Lightning's CLI changes jsonargparse's settings, so it waits until it is asked for.
        module = importlib.import_module(f"{__name__}.{'cli.forge_cli' if name == 'ForgeCLI' else '_api'}")
        if not hasattr(module, name):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(module, name)
