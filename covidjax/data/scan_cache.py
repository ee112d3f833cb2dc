"""A disk cache of values computed from scans, keyed by each scan's content hash."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from covidjax.data.dataset import ValidatedScans
from covidjax.data.validation import ReadErrors
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.scan import Scan
from covidjax.runtime import distributed
from covidjax.storage.cache import CacheStore, hash_values

WRITE_BATCH_SIZE = 128
ScanResults = dict[str, bytes | str]  # content hash -> the value, or an error message


def open_scan_store(namespace: str, preprocessing: Preprocessing) -> CacheStore:
    return CacheStore(hash_values(namespace, preprocessing))


def get_or_compute_values(
    namespace: str,
    data: ValidatedScans,
    compute_batches: Callable[[dict[str, Scan]], Iterator[ScanResults]],
) -> tuple[dict[int, bytes], ReadErrors]:
    """Return a value for each scan, computing those that are not cached.

    With several hosts, each computes its own shard, and all receive every value.

    Args:
        namespace: A hash of everything the values depend on, except scan and preprocessing.
        data: The scans.
        compute_batches: Takes the missing scans by content hash, and yields batches of results.

    Returns:
        The values by row index, and the errors of the other rows. Errors are not cached.
    """
    keys = data.content_hashes.tolist()
    is_local = distributed.assign_hosts(data.rows["path"]) == distributed.get_process_index()
    with open_scan_store(namespace, data.preprocessing) as store:
        results: ScanResults = dict(store.get_values(keys))

        def add_results(batch: ScanResults) -> None:
            values = {key: value for key, value in batch.items() if isinstance(value, bytes)}
            store.put_values({key: value for key, value in values.items() if key not in results})
            results.update(batch)

        missing = data.subset(is_local & np.array([key not in results for key in keys], bool))
        if len(missing):
            scans = dict(zip(missing.content_hashes.tolist(), missing.scans, strict=True))
            computed = (item for batch in compute_batches(scans) for item in batch.items())
            while write_batch := dict(itertools.islice(computed, WRITE_BATCH_SIZE)):
                add_results(write_batch)
        local_results = {key: results[key] for key in itertools.compress(keys, is_local)}
        for shard in distributed.gather_host_values(local_results):
            add_results(shard)
    row_results = [results[key] for key in keys]
    values = {row: value for row, value in enumerate(row_results) if isinstance(value, bytes)}
    errors = {row: value for row, value in enumerate(row_results) if isinstance(value, str)}
    return values, errors
