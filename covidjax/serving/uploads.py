"""The temporary storage of uploaded files, which counts them against the limits."""

import collections
import re
import shutil
import tempfile
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

from covidjax.data.sources import archives
from covidjax.errors import InputError
from covidjax.imaging.scan import has_suffix
from covidjax.serving.limits import Limits, RequestError

# Characters that some file system rejects or interprets.
UNSAFE_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f<>:"|?*]')
MAX_PATH_COMPONENT_BYTES = 200


class UploadedFile(NamedTuple):
    """The client's ``name`` for a file, its relative ``path`` on disk, and why it is unusable."""

    name: str
    path: str
    error: str = ""


class UploadStore:
    """The directory of all uploads, and their total size."""

    def __init__(self, directory: Path, limits: Limits) -> None:
        self.directory = directory
        self.limits = limits
        self._byte_count = 0
        self._lock = threading.Lock()

    def reserve_bytes(self, byte_count: int) -> None:
        """Add to the total size or, with a negative ``byte_count``, release space."""
        with self._lock:
            if self._byte_count + byte_count > self.limits.stored_bytes:
                raise RequestError(
                    507,
                    f"The server stores at most {self.limits.stored_bytes:,} bytes of uploads. "
                    "Remove the uploads from the worklist, or name the inputs on the command line.",
                )
            self._byte_count += byte_count


class Upload:
    """The files of one request, in a directory of their own."""

    def __init__(self, store: UploadStore) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=store.directory))
        self.files: list[UploadedFile] = []
        self._store = store
        self._byte_count = 0
        self._file_count = 0
        self._path_counts: collections.Counter[str] = collections.Counter()

    def create_file(self, name: str) -> BinaryIO | None:
        """Open a new file for the client's ``name``, or record an error and return None."""
        self._add_files(1)
        path = self._make_unique_path(name)
        file = self.directory / path
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            stream = file.open("xb")
        except OSError as error:
            self.files.append(UploadedFile(name, path, f"it cannot be stored: {error.strerror}"))
            return None
        self.files.append(UploadedFile(name, path))
        return stream

    def add_bytes(self, byte_count: int) -> None:
        self.check_size(self._byte_count + byte_count)
        self._store.reserve_bytes(byte_count)
        self._byte_count += byte_count

    def check_size(self, byte_count: int) -> None:
        if byte_count > (limit := self._store.limits.request_bytes):
            raise RequestError(
                413,
                f"A request may have {limit:,} bytes, with its zip archives extracted; got at "
                f"least {byte_count:,}. Send fewer files at a time.",
            )

    def extract_archives(self) -> None:
        """Replace each zip archive by a directory of the same name, or record its error."""
        for index, file in enumerate(self.files):
            if has_suffix(Path(file.path), (".zip",)) and not file.error:
                try:
                    self._extract_archive(self.directory / file.path)
                except InputError as error:
                    self.files[index] = file._replace(error=self.hide_directory(str(error)))

    def hide_directory(self, message: str) -> str:
        """Return ``message`` with paths that are relative to this upload."""
        pattern = re.escape(str(self.directory))
        return re.sub(pattern, "The upload", re.sub(rf"{pattern}[/\\]", "", message))

    def delete_files(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self._store.reserve_bytes(-self._byte_count)
        self._byte_count = 0

    def _extract_archive(self, archive: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self._store.directory) as staging_directory:
            content = Path(staging_directory, "content")
            try:
                with archives.open_archive(archive) as (zip_file, members):
                    self._add_files(len(members) - 1)
                    self.add_bytes(archives.count_member_bytes(members) - archive.stat().st_size)
                    archives.write_members(zip_file, members, content, archive)
            finally:
                archive.unlink()
            content.rename(archive)

    def _add_files(self, file_count: int) -> None:
        self._file_count += file_count
        if self._file_count > (limit := self._store.limits.request_files):
            raise RequestError(
                413,
                f"A request may have {limit:,} files, with its zip archives extracted; got at "
                f"least {self._file_count:,}. Send fewer files at a time.",
            )

    def _make_unique_path(self, name: str) -> str:
        """Return a path inside the directory that keeps the subdirectories and the extension."""
        components = [
            component.encode()[-MAX_PATH_COMPONENT_BYTES:].decode(errors="ignore")
            for component in re.split(r"[/\\]", UNSAFE_CHARACTER_PATTERN.sub("_", name))
            if component.strip(". ")
        ]
        *parents, base_name = components[-archives.MAX_PATH_DEPTH :] or ["file"]
        stem, dot, extension = base_name.partition(".")
        path = original_path = "/".join([*parents, base_name])
        # Some file systems ignore case. Equal names stay in one directory, as they may be a series.
        while self._path_counts[path.lower()]:
            self._path_counts[original_path.lower()] += 1
            number = self._path_counts[original_path.lower()]
            path = "/".join([*parents, f"{stem} ({number}){dot}{extension}"])
        self._path_counts[path.lower()] = 1
        return path
