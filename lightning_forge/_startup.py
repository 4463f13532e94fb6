"""What happens once, when the package is imported: both Lightning namespaces are loaded, and torch is checked."""

import contextlib
import importlib
import sys
import warnings

import torch
from lightning_utilities.core import rank_zero

from lightning_forge.common.edits import applied
from lightning_forge.common.toolchain import NEWEST_TESTED_TORCH, is_newer_than_tested
from lightning_forge.errors import ForgeWarning

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


def _import_lightning() -> None:
    """Import both namespaces. Each points `lightning_utilities` at itself, so one that the program has chosen stays."""
    chosen = [(vars(rank_zero), name, getattr(rank_zero, name)) for name in ("log", "rank_zero_deprecation_category")]
    with applied(chosen) if any(name in sys.modules for name in _NAMESPACES) else contextlib.nullcontext():
        for name in _NAMESPACES:
            importlib.import_module(name)


def warn_if_untested(torch_version: str) -> None:
    """Warn if torch is a later minor release than any that the tests have run on."""
    if is_newer_than_tested(torch_version):
        warnings.warn(
            f"lightning_forge has been tested up to torch {NEWEST_TESTED_TORCH}, and this is torch {torch_version}. It "
            "relies on private parts of torch. Where one has changed, it runs eagerly or refuses, and says so.",
            ForgeWarning,
            stacklevel=1,
        )


_import_lightning()
rank_zero.rank_zero_only(warn_if_untested)(torch.__version__)
