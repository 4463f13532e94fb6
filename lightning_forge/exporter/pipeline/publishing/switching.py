"""Replacing the files of an earlier export, so that no reader finds an old file beside a new one.

Several files cannot be replaced in one step. So the others are removed first, one rename of the first file switches
over, and then the new ones follow. An error or Ctrl-C switches back to copies of the old files in the same way. Data
files are named after their content, so they can arrive before all of that and leave after it.
"""

import contextlib
import dataclasses
import json
import os
import posixpath
import uuid
from collections.abc import Mapping, Sequence

from lightning_forge.common.files import duplicate, is_local, located, make_folder, move, remove_if_possible
from lightning_forge.errors import ExportError, safe_cause
from lightning_forge.exporter.pipeline.publishing.ownership import Place
from lightning_forge.exporter.pipeline.publishing.staging import Stage, folder_lock, writing
from lightning_forge.exporter.report import REPORT_SUFFIX, ExportReport


@dataclasses.dataclass(frozen=True)
class _File:
    """A file that waits at `source`, on the filesystem of its `target`."""

    place: Place
    source: str
    target: str

    @property
    def is_report(self) -> bool:
        return self.target == self.place.target + REPORT_SUFFIX

    def put_in_place(self) -> None:
        make_folder(self.place.filesystem, posixpath.dirname(self.target))
        move(self.place.filesystem, self.source, self.target)

    def remove(self) -> None:
        if self.place.filesystem.exists(self.target):
            self.place.filesystem.rm_file(self.target)


@dataclasses.dataclass
class _Plan:
    """The `new` files, in order, their `data`, and the `old` files that they replace."""

    new: list[_File] = dataclasses.field(default_factory=list)
    data: list[_File] = dataclasses.field(default_factory=list)
    old: list[_File] = dataclasses.field(default_factory=list)
    leftovers: list[tuple[Place, str]] = dataclasses.field(default_factory=list)

    def add(self, place: Place, report: ExportReport, sources: Mapping[str, str]) -> None:
        name = posixpath.basename(place.target)
        own = [_File(place, sources[x], place.beside(x)) for x in (name, name + REPORT_SUFFIX, *report.side_files)]
        self.new += own
        self.data += [_File(place, sources[each], place.beside(each)) for each in report.external_data]
        for target in (*(file.target for file in own), *place.own_side_files()):
            if place.filesystem.exists(target) and all(file.target != target for file in self.old):
                self.old.append(_File(place, place.backup_of(target), target))
        stale = [file for file in place.own_data() if posixpath.basename(file) not in report.external_data]
        of_killed_export = [place.backup_of(file.target) for file in own]
        self.leftovers += [(place, file) for file in (*stale, *of_killed_export, place.journal)]
        self.leftovers += [(place, file.source) for file in self.old if file.place is place]


def publish(drafts: Sequence[tuple[Stage, ExportReport]]) -> None:
    """Put verified files and their reports in place. All that needs room on a disk is done before anything changes."""
    with writing(" and ".join(stage.path for stage, _ in drafts), Exception), contextlib.ExitStack() as stack:
        sources = [_uploaded(stage, report, stack) for stage, report in drafts]
        for folder in sorted({posixpath.dirname(located(stage.path)[1]) for stage, _ in drafts}):
            stack.enter_context(folder_lock(folder))
        plan, undo = _Plan(), stack.enter_context(contextlib.ExitStack())
        for (stage, report), files in zip(drafts, sources, strict=True):
            (place := Place(stage.path)).check(report.side_checksums)
            plan.add(place, report, files)
            _write_journal(place, report, undo)
        for file in plan.old:
            undo.callback(remove_if_possible, file.place.filesystem, file.source)
            remove_if_possible(file.place.filesystem, file.source)
            duplicate(file.place.filesystem, file.target, file.source)
        for file in plan.data:
            if not file.place.filesystem.exists(file.target):
                undo.callback(remove_if_possible, file.place.filesystem, file.target)
            file.put_in_place()
        once_back = undo.pop_all()  # until then, the copies, the journal and the data are needed
        try:
            _switch(plan.new, plan.old)
        except BaseException:
            _switch_back(plan.old, plan.new)
            once_back.close()
            raise
        for place, leftover in dict.fromkeys(plan.leftovers):
            remove_if_possible(place.filesystem, leftover)


def _switch(incoming: Sequence[_File], outgoing: Sequence[_File]) -> None:
    """A report stays until it is replaced, and its checksums keep it from passing for that of another file."""
    for file in outgoing:
        if not file.is_report and not (incoming and file.target == incoming[0].target):
            file.remove()
    for file in incoming:
        file.put_in_place()
    for file in outgoing:
        if file.is_report and all(other.target != file.target for other in incoming):
            file.remove()


def _switch_back(old: Sequence[_File], new: Sequence[_File]) -> None:
    try:
        _switch(old, new)
    except Exception as error:
        raise ExportError(
            f"Publishing {new[0].place.path} was cut short, and could not be undone: {error}. Some files of the "
            "export may be missing, and no old one stands beside a new one. Export again."
            + (" The old ones are in that folder as `.<name>.earlier`." if old else "")
        ) from safe_cause(error)


def _uploaded(stage: Stage, report: ExportReport, cleanup: contextlib.ExitStack) -> dict[str, str]:
    """Bring each file safely to the target's filesystem, and return where it waits, by its final name."""
    (filesystem, target), here = located(stage.path), os.path.dirname(stage.file)
    folder, name = posixpath.split(target)
    with open(stage.file + REPORT_SUFFIX, "w", encoding="utf-8") as file:
        file.write(json.dumps(report.to_dict() | {"path": os.path.basename(stage.path)}, indent=1) + "\n")
    files = {each: os.path.join(here, each) for each in (*report.external_data, *report.side_files)}
    files |= {name: stage.file, name + REPORT_SUFFIX: stage.file + REPORT_SUFFIX}
    for each, source in files.items():
        if is_local(stage.path):
            with open(source, "rb+") as reader:
                os.fsync(reader.fileno())
        else:
            files[each] = posixpath.join(folder, f".{uuid.uuid4().hex[:12]}.partial")
            cleanup.callback(remove_if_possible, filesystem, files[each])
            filesystem.put_file(source, files[each])
    return files


def _write_journal(place: Place, report: ExportReport, undo: contextlib.ExitStack) -> None:
    checksums = {*place.vouched_for(), report.sha256, *report.side_checksums.values()}
    if not place.filesystem.exists(place.journal):  # one that a killed export left is still needed
        undo.callback(remove_if_possible, place.filesystem, place.journal)
    place.filesystem.pipe_file(place.journal, "\n".join(sorted(checksums)).encode())
