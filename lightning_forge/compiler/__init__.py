"""Compiling a module in place, reversibly, and reporting what came of it."""

from lightning_forge.compiler.api import (
    compile_model,
    compile_report,
    compile_settings,
    from_compiled,
    is_compiled,
    to_uncompiled,
)
from lightning_forge.compiler.report import CompileReport
from lightning_forge.compiler.settings import CompileSettings

__all__ = [
    "CompileReport",
    "CompileSettings",
    "compile_model",
    "compile_report",
    "compile_settings",
    "from_compiled",
    "is_compiled",
    "to_uncompiled",
]
