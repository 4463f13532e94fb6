"""Model folders: staging their side files with the model, so that all are published together."""

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

from lightning_forge.common.files import checksum, is_model_folder
from lightning_forge.exporter import notes
from lightning_forge.exporter.folder import readme
from lightning_forge.exporter.folder.assets import write_assets
from lightning_forge.exporter.paths import output_paths
from lightning_forge.exporter.pipeline import generation, publishing
from lightning_forge.exporter.pipeline.drafts import Draft
from lightning_forge.exporter.pipeline.request import ExportRequest


def with_side_files(drafts: list[Draft], request: ExportRequest, path: str) -> list[Draft]:
    """Return the files of the folder `path`, of which the first has the side files."""
    first, *others = drafts
    staging = os.path.dirname(first.stage.file)
    with tempfile.TemporaryDirectory(dir=staging) as scratch, notes.collected() as found, publishing.writing(path):
        side = _assets(Path(scratch), request, path)
        if readme.NAME not in side and not _has_own_readme(request, path):
            reports, examples = [x.report for x in drafts], [x.suite.cases[0].tensors for x in drafts]
            text = readme.text(reports, examples, side, generates=request.settings.generate)
            (file := Path(scratch, readme.NAME)).write_text(text, encoding="utf-8")
            side[readme.NAME] = checksum(file)
        shutil.copytree(scratch, staging, copy_function=os.replace, dirs_exist_ok=True)
    side = first.report.side_checksums | side
    report = dataclasses.replace(first.report, side_files=tuple(side), side_checksums=side)
    return [dataclasses.replace(first, report=report).with_notes(found), *others]


def check_folders(request: ExportRequest) -> notes.Notes:
    """Raise if a side file cannot be written, or would replace a file that is not ours. Returns what is missing."""
    with notes.collected() as found:
        for path in filter(is_model_folder, request.paths):
            with tempfile.TemporaryDirectory() as scratch:
                side: dict[str, str | None] = dict(_assets(Path(scratch), generation.locate_model(request), path))
            if not _has_own_readme(request, path):
                side.setdefault(readme.NAME, None)
            publishing.check_replaceable(output_paths([path], request.settings)[0], side)
    return found


def _assets(folder: Path, request: ExportRequest, path: str) -> dict[str, str]:
    """Write the assets, and return their checksums by name."""
    write_assets(folder, request.module, request.run.data, request.settings, path)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def _has_own_readme(request: ExportRequest, path: str) -> bool:
    return any(isinstance(asset, str) and os.path.basename(asset) == readme.NAME for asset in request.settings.assets)
