"""Writing files aside, and putting them in place together, over nothing but an earlier export."""

from lightning_forge.exporter.pipeline.publishing.ownership import FileInTheWayError, check_replaceable
from lightning_forge.exporter.pipeline.publishing.staging import Stage, check_writable_path, staged, writing
from lightning_forge.exporter.pipeline.publishing.switching import publish

__all__ = ["FileInTheWayError", "Stage", "check_replaceable", "check_writable_path", "publish", "staged", "writing"]
