"""Which files an export may replace: those that an export wrote, and that nobody has changed since.

A report vouches for a file by its checksum. A file and its report cannot be replaced in one step, so while they are, a
journal beside them vouches for both versions. A killed export thus leaves nothing that the next one would refuse.
"""

import contextlib
import functools
import hashlib
import logging
import posixpath
from collections.abc import Mapping

import fsspec

from lightning_forge.common.files import join_inside, located
from lightning_forge.errors import ExportError
from lightning_forge.exporter.formats.data_files import DATA_FILE
from lightning_forge.exporter.formats.registry import FORMATS
from lightning_forge.exporter.pipeline.publishing.staging import folder_lock, writing
from lightning_forge.exporter.report import REPORT_SUFFIX, ExportReport

_REPORT_ENDINGS = tuple(extension + REPORT_SUFFIX for entry in FORMATS.values() for extension in entry.extensions)
_TO_KEEP = " (to keep it in a model folder, name it in `assets=`)"

_log = logging.getLogger(__name__)


class FileInTheWayError(ExportError):
    """An export would replace a file that is not its to replace."""


class Place:
    """The place of one exported file, and what is there now.

    Attributes:
        target: The file's path within `filesystem`.
        earlier: The report that is there.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.filesystem, self.target = located(path)
        self.folder, name = posixpath.split(self.target)
        self.journal = self.beside(f".{name}.publishing")
        self.earlier = self._report(self.target + REPORT_SUFFIX)

    def beside(self, name: str) -> str:
        """Return the path of another file in the folder."""
        return posixpath.join(self.folder, name)

    def backup_of(self, file: str) -> str:
        """Return where a file of the earlier export waits while it is replaced."""
        return self.beside(f".{posixpath.relpath(file, self.folder).replace('/', '.')}.earlier")

    def checksum(self, file: str) -> str | None:
        """Return the SHA-256 of a file, or None if there is none, or it is empty."""
        try:
            info = self.filesystem.info(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _checksum(self.filesystem, file, repr(info)) if info["type"] == "file" and info["size"] else None

    def vouched_for(self) -> set[str]:
        """Return the checksums of the files that exports have written here."""
        has_journal = self.filesystem.exists(self.journal)
        found = set(self.filesystem.cat_file(self.journal).decode().split() if has_journal else ())
        return found | ({self.earlier.sha256, *self.earlier.side_checksums.values()} if self.earlier else set())

    def own_side_files(self) -> list[str]:
        """Return the earlier export's side files that are as it wrote them."""
        written = self.earlier.side_checksums if self.earlier else {}
        files = {}
        for name, sha256 in written.items():
            with contextlib.suppress(ValueError):  # a report is data, and may name any path
                files[join_inside(self.folder, name)] = sha256
        return [file for file, sha256 in files.items() if self.checksum(file) == sha256]

    def own_data(self) -> list[str]:
        """Return the earlier export's data files. If its graph has been renamed or copied, they belong to that."""
        if not self.earlier or not self.earlier.external_data or self.checksum(self.target) != self.earlier.sha256:
            return []
        size, graphs = self.filesystem.size(self.target), []
        for info in self.filesystem.ls(self.folder, detail=True):
            name = posixpath.basename(info["name"])
            is_ours = name.startswith(".") or name.endswith(REPORT_SUFFIX) or DATA_FILE.fullmatch(name)
            is_alike = info["type"] == "file" and size / 2 <= info["size"] <= 2 * size
            if is_alike and not is_ours and self.beside(name) != self.target:
                graphs.append(self.filesystem.cat_file(self.beside(name)))
        names = filter(DATA_FILE.fullmatch, self.earlier.external_data)
        return [self.beside(name) for name in names if not any(name.encode() in graph for graph in graphs)]

    def check(self, side_files: Mapping[str, str | None]) -> None:
        """Raise `ExportError` if a file is in the way. Side files come with their new checksums, if those are known."""
        known = {None, *self.vouched_for()}
        if self.earlier is None and self.checksum(self.target + REPORT_SUFFIX):
            raise self._in_the_way(self.path + REPORT_SUFFIX, "is not an export report that this version can read")
        if self.checksum(self.target) not in known:
            foreign = "has no export report, so it may be a checkpoint or another tool's file"
            raise self._in_the_way(
                self.path, "has been changed or replaced since its export" if self.earlier else foreign
            )
        for name, new in side_files.items():
            found = self.checksum(self.beside(name))
            if found in known or found == new or self._is_of_a_neighbour(found):
                continue
            # A report may name a side file without its checksum. Then only the new content can clear it.
            if new or not self.earlier or name not in {*self.earlier.side_files} - self.earlier.side_checksums.keys():
                shown = posixpath.join(posixpath.dirname(self.path), name)
                raise self._in_the_way(
                    shown, "has been edited, or comes from another tool" + _TO_KEEP * (name != "genai_config.json")
                )

    def _is_of_a_neighbour(self, sha256: str | None) -> bool:
        files = (
            file for file in self.filesystem.ls(self.folder, detail=False) if file.lower().endswith(_REPORT_ENDINGS)
        )
        return any(report and sha256 in report.side_checksums.values() for report in map(self._report, files))

    def _report(self, file: str) -> ExportReport | None:
        try:
            return ExportReport.read(self.filesystem, file, self.path) if self.filesystem.isfile(file) else None
        except ExportError:
            _log.debug("A file is not an export report.", exc_info=True)
            return None

    def _in_the_way(self, file: str, why: str) -> ExportError:
        return FileInTheWayError(
            f"Exporting to {self.path} would replace {file}, which {why}. Move or delete that file, or choose another "
            "`path`. Nothing was changed."
        )


def check_replaceable(path: str, side_files: Mapping[str, str | None]) -> None:
    """Raise `ExportError` if an export to `path` would replace a file that no export wrote, or that was edited."""
    with writing(path), folder_lock(posixpath.dirname(located(path)[1])):
        Place(path).check(side_files)


@functools.lru_cache(maxsize=64)
def _checksum(filesystem: fsspec.AbstractFileSystem, file: str, version: str) -> str:
    """One export asks several times, and a remote file would be downloaded for each."""
    digest = hashlib.sha256()
    with filesystem.open(file, "rb") as reader:
        while block := reader.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()
