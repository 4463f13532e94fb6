"""The public names. Importing them registers the strategies with Lightning."""

from lightning_forge import _startup  # noqa: F401  (before anything else imports Lightning)
from lightning_forge.callbacks.compile import Compile
from lightning_forge.callbacks.export.callback import Export
from lightning_forge.callbacks.export.scoring import validate_export
from lightning_forge.callbacks.meta_init import MetaInit
from lightning_forge.compiler import (
    CompileEvent,
    CompileReport,
    CompileSettings,
    compile_model,
    compile_report,
    compile_settings,
    from_compiled,
    is_compiled,
    to_uncompiled,
)
from lightning_forge.errors import CompileError, ExportError, ForgeError, ForgeWarning, MaterializeError, StrategyError
from lightning_forge.exporter import (
    ExportedModel,
    ExportReport,
    FormReport,
    Swap,
    TensorSpec,
    export_model,
    load_export,
    portable_layers,
    register_swap,
    verify_export,
)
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
    "CompileEvent",
    "CompileReport",
    "CompileSettings",
    "Export",
    "ExportError",
    "ExportReport",
    "ExportedModel",
    "ForgeDeepSpeedStrategy",
    "ForgeError",
    "ForgeFSDPStrategy",
    "ForgeModelParallelStrategy",
    "ForgeStrategyMixin",
    "ForgeWarning",
    "FormReport",
    "MaterializeError",
    "MetaInit",
    "MetaInitReport",
    "StrategyError",
    "Swap",
    "TensorSpec",
    "check_strategy",
    "compile_model",
    "compile_report",
    "compile_settings",
    "export_model",
    "from_compiled",
    "is_compiled",
    "is_meta_init",
    "is_on_meta_device",
    "load_export",
    "materialize",
    "meta_init",
    "portable_layers",
    "register_swap",
    "to_uncompiled",
    "validate_export",
    "verify_export",
]
