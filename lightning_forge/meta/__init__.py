"""Recording how a model is built, and materializing it later by replay or from a checkpoint."""

from lightning_forge.meta._torch import local_index
from lightning_forge.meta.materialization import Materialization, materialize, prepare
from lightning_forge.meta.recording.context import deferring, is_meta_init, meta_init
from lightning_forge.meta.recording.discovery import is_on_meta_device
from lightning_forge.meta.report import MetaInitReport
from lightning_forge.meta.settings import INITS, InitSettings, Resume

__all__ = [
    "INITS",
    "InitSettings",
    "Materialization",
    "MetaInitReport",
    "Resume",
    "deferring",
    "is_meta_init",
    "is_on_meta_device",
    "local_index",
    "materialize",
    "meta_init",
    "prepare",
]
