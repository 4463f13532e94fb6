"""What happens once, when the package is imported: both Lightning namespaces are loaded, and torch is checked."""

import importlib
import inspect
import logging
import sys
import warnings
from typing import Any

import torch
from lightning_utilities.core import rank_zero
from packaging.version import Version

from lightning_forge.errors import ForgeWarning

NEWEST_TESTED_TORCH = "2.14"

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


class _LoggerOfTheCaller:
    """Forwards to the logger of the namespace that is calling, for a program that imports Lightning after us."""

    def __getattr__(self, name: str) -> Any:
        frame = inspect.currentframe()
        while frame and not frame.f_globals.get("__name__", "").startswith(_NAMESPACES):
            frame = frame.f_back
        standalone = frame is not None and frame.f_globals["__name__"].startswith(_NAMESPACES[0])
        return getattr(logging.getLogger(f"{_NAMESPACES[0 if standalone else 1]}.utilities.rank_zero"), name)


def _import_lightning() -> None:
    """Import both namespaces, and leave Lightning's messages on the logger that they would have gone to.

    Each namespace points the one logger of `lightning_utilities` at itself when it is imported
    (`src/lightning/pytorch/utilities/rank_zero.py` in https://github.com/Lightning-AI/pytorch-lightning).
    """
    chosen = {name: getattr(rank_zero, name) for name in ("log", "rank_zero_deprecation_category")}
    if not any(name in sys.modules for name in _NAMESPACES):
        chosen = {"log": _LoggerOfTheCaller()}
    for name in _NAMESPACES:
        importlib.import_module(name)
    vars(rank_zero).update(chosen)


def warn_if_untested(torch_version: str) -> None:
    """Warn if torch is a later minor release than any that the tests have run on."""
    if Version(torch_version).release[:2] > Version(NEWEST_TESTED_TORCH).release:
        warnings.warn(
            f"lightning_forge has been tested up to torch {NEWEST_TESTED_TORCH}, and this is torch {torch_version}. It "
            "relies on private parts of torch that may have changed. Upgrade lightning-forge, or compare a few steps "
            "with a run that has none of its callbacks.",
            ForgeWarning,
            stacklevel=1,
        )


_import_lightning()
rank_zero.rank_zero_only(warn_if_untested)(torch.__version__)
