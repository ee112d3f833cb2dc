"""Validation of a dataset: find every unreadable scan, and hash each sample's content."""

import contextlib
import dataclasses
import functools
import json
import logging
from importlib.metadata import version
from typing import overload

import cv2
import numpy as np

from covidjax.data.dataset import (
    Dataset,
    FeatureTable,
    ScanDataset,
    ValidatedDataset,
    ValidatedScans,
    ValidatedTable,
)
from covidjax.data.intensity_scales import check_volume_scales, list_reading_notes
from covidjax.data.sources.scan_index import get_skip_errors
from covidjax.errors import InputError, format_list
from covidjax.imaging.data_files import list_content_files
from covidjax.imaging.decoding import UnreadableImageError, wrap_read_errors
from covidjax.imaging.readers.stack import DecodeError
from covidjax.imaging.scan import Scan
from covidjax.imaging.verification import ScanSummary, check_header, verify_scan
from covidjax.runtime import distributed
from covidjax.runtime.parallel import map_items_with_progress
from covidjax.storage.cache import CacheStore, hash_file, hash_values
from covidjax.storage.source_hash import hash_source

logger = logging.getLogger(__name__)

# A larger file's header is checked before the file is hashed, so an oversized one fails quickly.
MAX_UNCHECKED_FILE_BYTES = 20_000_000
MAX_MANIFEST_COLUMNS = 10  # a sheet with more, and no readable file, may be a feature table
ReadErrors = dict[int, str]  # row index -> why the scan cannot be read


@functools.cache
def hash_reader_code() -> str:
    """Hash the code and library versions that decide which pixels a scan is decoded to."""
    versions = map(version, ("tifffile", "pydicom", "nibabel", "SimpleITK"))
    return hash_values(hash_source("covidjax.imaging"), cv2.__version__, *versions)


@overload
def validate_dataset(data: ScanDataset) -> ValidatedScans: ...
@overload
def validate_dataset(data: FeatureTable) -> ValidatedTable: ...
@overload
def validate_dataset(data: Dataset) -> ValidatedDataset: ...
def validate_dataset(data: Dataset) -> ValidatedDataset:
    """Verify and hash the samples, unless that has been done.

    Raises:
        InputError: If scans are unreadable. With ``skip_unreadable`` they are dropped instead.
            Also if volumes without units are mixed with scans in Hounsfield units.
    """
    if isinstance(data, ValidatedTable):
        return data
    if isinstance(data, FeatureTable):
        rounded = data.round_features(data.compute_offsets()).features
        hashes = np.array([hash_values(row) for row in rounded])
        return data.convert_type(ValidatedTable, content_hashes=hashes)
    assert isinstance(data, ScanDataset)
    validated, errors, summaries = _verify_scans(data)
    readable = drop_unreadable_scans(validated, errors)
    check_volume_scales(validated, summaries)
    return _add_reading_notes(readable, list_reading_notes(validated, summaries))


def drop_unreadable_scans(
    data: ValidatedScans, errors: ReadErrors, problem: str = "could not be read", advice: str = ""
) -> ValidatedScans:
    """Drop the rows with ``errors`` if ``skip_unreadable`` is set, and else raise.

    The report's note states the rows' ``problem``, and the error message ends with ``advice``.
    """
    if not errors:
        return data
    if not data.read_options.skip_unreadable or len(errors) == len(data):
        hint = "\nRepair or remove these files, or skip them with `skip_unreadable=True`."
        raise_on_read_errors(data, errors, hint + advice)
    logger.warning("Skipping unreadable scans. %s", _format_read_errors(data, errors))
    note = f"{len(errors)} of {len(data)} scans {problem}, and were left out."
    readable = data.subset(np.delete(np.arange(len(data)), list(errors)))
    return dataclasses.replace(readable, notes=(*data.notes, note))


def check_scans(data: ScanDataset) -> tuple[ValidatedScans, ReadErrors]:
    """Verify and hash every scan. An unreadable scan keeps its row, with an empty hash."""
    validated, errors, summaries = _verify_scans(data)
    return _add_reading_notes(validated, list_reading_notes(validated, summaries)), errors


def _verify_scans(data: ScanDataset) -> tuple[ValidatedScans, ReadErrors, dict[int, ScanSummary]]:
    """Return the hashed scans, the errors, and the summaries of the readable rows."""
    if isinstance(data, ValidatedScans):
        return data, {}, {}
    hosts = distributed.assign_hosts(data.rows["path"])
    local_scans = data.subset(hosts == distributed.get_process_index()).scans
    has_volumes = any(scan.is_volume for scan in local_scans)
    with CacheStore(hash_reader_code()) as store:
        verified = store.get_values(store.list_keys())
        check = functools.partial(_check_scan, cached_summaries=verified)
        local_results = list(
            map_items_with_progress(check, local_scans, "Checking files", has_volumes)
        )
        store.put_values(
            {key: text.encode() for key, text in local_results if key and key not in verified}
        )
    shards = [iter(shard) for shard in distributed.gather_host_values(local_results)]
    results = [next(shards[host]) for host in hosts]
    hashes = np.array([content_hash for content_hash, _ in results])
    errors = {row: text for row, (key, text) in enumerate(results) if not key}
    errors = dict(sorted((errors | get_skip_errors(data)).items()))
    summaries = {
        row: ScanSummary(*json.loads(text))
        for row, (_, text) in enumerate(results)
        if row not in errors
    }
    return data.convert_type(ValidatedScans, content_hashes=hashes), errors, summaries


def _add_reading_notes(data: ValidatedScans, notes: list[str]) -> ValidatedScans:
    """Append and log ``notes``. They need pixels, so they are not in the loader's summary."""
    if not notes:
        return data
    logger.warning("\n".join(notes))
    return dataclasses.replace(data, notes=(*data.notes, *notes))


def raise_on_read_errors(data: Dataset, errors: ReadErrors, hint: str = "") -> None:
    """Raise one error that lists all unreadable scans, followed by ``hint``, if there are any."""
    if not errors:
        return
    if len(errors) == len(data):  # the cause is then more likely the paths than the files
        hint = ""
        if data.line_numbers is not None:
            hint = "\nRelative paths are resolved against the manifest's directory."
            hint += " If the files are elsewhere, give `image_directory`."
            if len(data.rows.columns) > MAX_MANIFEST_COLUMNS:
                hint += " If it is a feature table, rename its column of file names to 'id'."
    raise InputError(_format_read_errors(data, errors) + hint)


def _check_scan(scan: Scan, cached_summaries: dict[str, bytes]) -> list[str]:
    """Return [content hash, summary as JSON] or ["", error]. Hosts exchange lists, not tuples."""
    try:
        with wrap_read_errors(scan.path):
            if scan.files and scan.files[0].is_dir():
                return ["", "the directory contains no scans"]
            if scan.files and scan.files[0].stat().st_size > MAX_UNCHECKED_FILE_BYTES:
                check_header(scan)
            content_hash = _hash_scan(scan)
        if content_hash in cached_summaries:
            return [content_hash, cached_summaries[content_hash].decode()]
        return [content_hash, json.dumps(verify_scan(scan))]
    except UnreadableImageError as error:
        return ["", error.reason]


def _hash_scan(scan: Scan) -> str:
    """Hash all that determines the pixels. Saved models store these hashes, so they are stable."""
    files = list_content_files(scan.files)
    if scan.mask and scan.mask.is_file():
        with contextlib.suppress(DecodeError):  # verify_scan reports it as the mask's error
            files += list_content_files([scan.mask])
    arrays = [] if scan.array is None else [scan.array]
    return hash_values(*arrays, *map(hash_file, files), bool(scan.mask), *scan.frames)


def _format_read_errors(data: Dataset, errors: ReadErrors) -> str:
    paths = data.rows["path"].tolist()
    lines = (f"{data.root / paths[row]}: {reason}" for row, reason in errors.items())
    details = format_list(lines, max_items=1000, separator="\n  ")
    return f"{len(errors)} of {len(data)} images cannot be read:\n  {details}"
