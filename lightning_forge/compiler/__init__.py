"""Compiling a module in place, reversibly, and reporting what came of it."""

from lightning_forge.compiler._torch import is_disabled
from lightning_forge.compiler.api import (
    compile_model,
    compile_report,
    compile_settings,
    from_compiled,
    is_compiled,
    refuse_or_warn,
    to_uncompiled,
)
from lightning_forge.compiler.coverage import Coverage
from lightning_forge.compiler.method import CompiledMethod, install
from lightning_forge.compiler.regions import select_regions
from lightning_forge.compiler.report import CompileEvent, CompileReport
from lightning_forge.compiler.session import CompileSession
from lightning_forge.compiler.settings import CompileSettings
from lightning_forge.compiler.timing import StepTimer, could_be_fused
from lightning_forge.compiler.toolchain import check_toolchain

# Pickles of compiled modules name `CompiledMethod`, `CompileSession` and `CompileSettings` by this package.
__all__ = [
    "CompileEvent",
    "CompileReport",
    "CompileSession",
    "CompileSettings",
    "CompiledMethod",
    "Coverage",
    "StepTimer",
    "check_toolchain",
    "compile_model",
    "compile_report",
    "compile_settings",
    "could_be_fused",
    "from_compiled",
    "install",
    "is_compiled",
    "is_disabled",
    "refuse_or_warn",
    "select_regions",
    "to_uncompiled",
]
