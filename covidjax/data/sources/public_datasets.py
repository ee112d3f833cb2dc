"""The catalog's datasets, stored as manifests or feature tables in the cache directory."""

import hashlib
import os
import shutil
import zipfile
import zlib
from pathlib import Path

import pooch
from filelock import FileLock

from covidjax.data.dataset import Dataset, FeatureTable
from covidjax.data.sources.catalog import CATALOG, CatalogEntry
from covidjax.data.sources.file_names import sanitize_stem
from covidjax.errors import InputError, get_registry_entry
from covidjax.storage.atomic_write import write_directory_atomically, write_npz
from covidjax.storage.cache import get_cache_directory
from covidjax.storage.staging import create_staging_directory

TIMEOUT_SECONDS = (5, 30)  # to connect, and between bytes
MANIFEST_FILE = "manifest.csv"
TABLE_FILE = "table.npz"


def find_public_dataset(name: str) -> Path:
    """Return the manifest or feature table of a public dataset, downloading it if necessary."""
    with _lock_dataset(name):
        if file := _find_prepared_file(name):
            return file
        from covidjax.data.sources import tfds_store

        # Version 0.2.0 stored these datasets with tensorflow-datasets.
        if builder := tfds_store.find_builder("covidjax_" + name.replace("-", "_")):
            return tfds_store.unpack_builder(builder)
        return prepare_public_dataset(name)


def prepare_public_dataset(name: str, source_directory: Path | None = None) -> Path:
    """Build a dataset from ``source_directory``, or else from a download, and return its file."""
    entry = get_registry_entry(CATALOG, name, "dataset")
    with (
        _lock_dataset(name),
        create_staging_directory(_get_dataset_directory(name).parent) as download_directory,
    ):
        source_directory = source_directory or _download_dataset(name, entry, download_directory)
        data = entry.read_files(source_directory.expanduser().absolute())
        with write_directory_atomically(_get_dataset_directory(name), "data set") as staging:
            file_name = _write_dataset(data, staging)
    return _get_dataset_directory(name) / file_name


def _get_dataset_directory(name: str) -> Path:
    return get_cache_directory() / "datasets" / name


def _lock_dataset(name: str) -> FileLock:
    return FileLock(_get_dataset_directory(name).with_suffix(".lock"), is_singleton=True)


def _find_prepared_file(name: str) -> Path | None:
    files = (_get_dataset_directory(name) / file_name for file_name in (MANIFEST_FILE, TABLE_FILE))
    return next(filter(Path.exists, files), None)


def _download_dataset(name: str, entry: CatalogEntry, directory: Path) -> Path:
    remedy = f"Get it from {entry.source}, then run: covidjax datasets {name} --from DIR"
    if not entry.downloads:
        raise InputError(f"{name} cannot be downloaded automatically. {remedy}")
    host = os.environ.get("COVIDJAX_GITHUB", "https://github.com").rstrip("/")
    for file_name, url_path in entry.downloads.items():
        try:
            _download_file(f"{host}/{url_path}", directory / file_name, entry.checksums[file_name])
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Could not download {name} ({error}). {remedy}") from error
    return directory


def _download_file(url: str, file: Path, checksum: str) -> None:
    """Download ``file``, unpack it if it is an archive, and raise ValueError unless it matches."""
    is_archive = file.suffix == ".zip"
    pooch.retrieve(
        url,
        known_hash=None if is_archive else checksum,
        fname=file.name,
        path=file.parent,
        processor=pooch.Unzip(extract_dir=file.stem) if is_archive else None,
        downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS),
    )
    if is_archive:
        # GitHub puts the commit's tree in one top-level directory.
        roots = list(file.with_suffix("").iterdir())
        if [_hash_git_object(root).hex() for root in roots] != [checksum]:
            raise ValueError(f"the content of {file.name} does not match the checksum {checksum}")


def _hash_git_object(path: Path) -> bytes:
    """Return the id that Git gives to a file or to a tree of files that are not executable."""
    if path.is_dir():
        kind, content = b"tree", b""
        for child in sorted(path.iterdir(), key=lambda p: os.fsencode(p.name + "/" * p.is_dir())):
            mode = b"40000" if child.is_dir() else b"100644"
            content += b"%s %s\0%s" % (mode, os.fsencode(child.name), _hash_git_object(child))
    else:
        kind, content = b"blob", path.read_bytes()
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(content), content)).digest()


def _write_dataset(data: Dataset, directory: Path) -> str:
    rows = data.rows.drop(columns="name", errors="ignore")
    if isinstance(data, FeatureTable):
        write_npz(data.features, rows.drop(columns="path", errors="ignore"), directory / TABLE_FILE)
        return TABLE_FILE
    file_names = []
    for index, file in enumerate(map(Path, rows["path"])):
        file_names.append(f"{index}-{sanitize_stem(file)}{file.suffix}")
        shutil.copyfile(file, directory / file_names[-1])
    rows.assign(path=file_names).to_csv(directory / MANIFEST_FILE, index=False)
    return MANIFEST_FILE
