"""PyTorch Lightning callbacks that build, compile and export a model, and match eager PyTorch or say why not."""

from lightning_forge.callbacks.compile import Compile
from lightning_forge.callbacks.export import Export
from lightning_forge.callbacks.meta_init import MetaInit
from lightning_forge.compiler import (
    CompileReport,
    compile_model,
    compile_report,
    compile_settings,
    from_compiled,
    is_compiled,
    to_uncompiled,
)
from lightning_forge.errors import CompileError, ExportError, ForgeError, ForgeWarning, MaterializeError, StrategyError
from lightning_forge.exporter import ExportReport, export_model, portable_layers, register_swap, verify_export
from lightning_forge.meta import MetaInitReport, is_meta_init, is_on_meta_device, materialize, meta_init
from lightning_forge.strategies import (
    ForgeDeepSpeedStrategy,
    ForgeFSDPStrategy,
    ForgeModelParallelStrategy,
    ForgeStrategyMixin,
    check_strategy,
)

__all__ = [
    "Compile",
    "CompileError",
    "CompileReport",
    "Export",
    "ExportError",
    "ExportReport",
    "ForgeDeepSpeedStrategy",
    "ForgeError",
    "ForgeFSDPStrategy",
    "ForgeModelParallelStrategy",
    "ForgeStrategyMixin",
    "ForgeWarning",
    "MaterializeError",
    "MetaInit",
    "MetaInitReport",
    "StrategyError",
    "check_strategy",
    "compile_model",
    "compile_report",
    "compile_settings",
    "export_model",
    "from_compiled",
    "is_compiled",
    "is_meta_init",
    "is_on_meta_device",
    "materialize",
    "meta_init",
    "portable_layers",
    "register_swap",
    "to_uncompiled",
    "verify_export",
]
