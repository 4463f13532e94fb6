"""Recording how a model is built, and filling it later by replay or from a checkpoint."""

from lightning_forge.meta.context import is_meta_init, meta_init
from lightning_forge.meta.materialization import INITS, Materialization, is_on_meta_device, materialize
from lightning_forge.meta.report import MetaInitReport

__all__ = [
    "INITS",
    "Materialization",
    "MetaInitReport",
    "is_meta_init",
    "is_on_meta_device",
    "materialize",
    "meta_init",
]
