"""Why a tracer stops, where that decides what is tried next."""

from lightning_forge.errors import ExportError


class NeedsWeightsError(Exception):
    """A tracer went as far as fake weights allow. The message says what it could not try."""


class ValueBranchError(ExportError):
    """The model's Python code depends on a tensor's values, which no choice of dynamic axes can change."""
