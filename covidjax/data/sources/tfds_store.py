"""Datasets prepared with tensorflow-datasets (TFDS), unpacked without TensorFlow."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core import read_only_builder

from covidjax.data.labels import parse_split
from covidjax.data.sources.file_names import sanitize_stem
from covidjax.errors import InputError, format_list
from covidjax.runtime.progress import track_progress
from covidjax.storage.atomic_write import write_npz
from covidjax.storage.cache import get_cache_directory, hash_values

logger = logging.getLogger(__name__)

MANIFEST_COLUMNS = ("path", "label", "split", "patient", "patient_id", "source", "modality")


def find_tfds_dataset(name: str) -> Path:
    """Return a manifest or feature table in the cache, for ``tfds:NAME``."""
    if (builder := find_builder(name.removeprefix("tfds:"))) is None:
        raise InputError(
            f"{name} is not prepared in {_get_store_directory()}. Prepare it with "
            "tensorflow-datasets as array_record or parquet, or set TFDS_DATA_DIR."
        )
    return unpack_builder(builder)


def find_builder(name: str) -> tfds.core.DatasetBuilder | None:
    """Return the builder of a prepared dataset, or None."""
    try:
        return read_only_builder.builder_from_files(name, data_dir=_get_store_directory())
    except (tfds.core.DatasetNotFoundError, ValueError):
        return None


def unpack_builder(builder: tfds.core.DatasetBuilder) -> Path:
    """Write a dataset's files into the cache, once, and return its manifest or feature table."""
    modified_time = Path(builder.data_dir, "dataset_info.json").stat().st_mtime_ns
    name = f"{builder.name}-{hash_values(builder.data_dir, modified_time)[:8]}"
    directory = get_cache_directory() / "datasets" / name
    file = directory / ("table.npz" if "features" in builder.info.features else "manifest.csv")
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not file.exists():
            staging_file = file.with_stem("unfinished")
            _write_examples(builder, staging_file)
            staging_file.replace(file)
    return file


def _get_store_directory() -> str:
    return os.environ.get("TFDS_DATA_DIR") or str(Path.home() / "tensorflow_datasets")


def _find_keys(builder: tfds.core.DatasetBuilder, feature_type: type) -> list[str]:
    """Return the keys of the features of one type; only the supervised ones if there are any."""
    features = builder.info.features
    keys = [key for key in features if isinstance(features[key], feature_type)]
    return [key for key in keys if key in (builder.info.supervised_keys or ())] or keys


def _read_examples(
    builder: tfds.core.DatasetBuilder, split: str, image_keys: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield examples with their images still encoded, as TFDS's decoder truncates 16-bit values."""
    decoders = dict.fromkeys(image_keys, tfds.decode.SkipDecoding())
    source = builder.as_data_source(split, decoders=decoders)
    expected_count = builder.info.splits[split].num_examples
    if len(source) != expected_count:
        raise InputError(
            f"tfds:{builder.name} holds {len(source)} of its {expected_count} {split} examples, as "
            "tensorflow-datasets can lose some in parquet. Prepare it as array_record."
        )
    return track_progress(source, f"Unpacking {split}", len(source))


def _write_examples(builder: tfds.core.DatasetBuilder, file: Path) -> None:
    """Write ``file`` as a feature table, or as a manifest with the images beside it."""
    image_keys = _find_keys(builder, tfds.features.Image)
    label_keys = _find_keys(builder, tfds.features.ClassLabel)
    expected_image_count = 1 if file.suffix == ".csv" else 0
    if len(label_keys) != 1 or len(image_keys) != expected_image_count:
        raise InputError(
            f"tfds:{builder.name} must have one image and one class per example, got the images "
            f"{image_keys} and the classes {label_keys}. List its images in a manifest instead."
        )
    if builder.info.file_format.value not in ("array_record", "parquet"):
        raise InputError(
            f"tfds:{builder.name} needs TensorFlow. Prepare it as array_record or parquet."
        )
    standard_splits = list(filter(parse_split, builder.info.splits))
    other_splits = sorted(set(builder.info.splits) - set(standard_splits))
    if standard_splits and other_splits:
        logger.warning("Left out, as neither train, val nor test: %s.", format_list(other_splits))
    label_feature = builder.info.features[label_keys[0]]
    records: list[dict[str, Any]] = []
    for split in standard_splits or builder.info.splits:
        for example in _read_examples(builder, split, image_keys):
            label = int(example.pop(label_keys[0]))
            if label < 0:  # a test split with withheld labels
                continue
            content = example.pop(image_keys[0]) if image_keys else None
            record = {
                key: value.decode(errors="replace") if isinstance(value, bytes) else value
                for key, value in example.items()
            }
            record |= {"label": label_feature.int2str(label), "split": parse_split(split)}
            if content:
                suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
                stem = sanitize_stem(str(record.get("name", ""))) or split
                record["path"] = f"{record.get('row', len(records))}-{stem}{suffix}"
                (file.parent / record["path"]).write_bytes(content)
            records.append(record)
    rows = pd.DataFrame(records)
    if "row" in rows:
        rows = rows.sort_values("row")  # undoes TFDS's shuffling
    if not standard_splits:
        rows = rows.drop(columns="split")
    manifest = rows[[name for name in rows if name in MANIFEST_COLUMNS]]
    if image_keys:
        manifest.to_csv(file, index=False)
    else:
        write_npz(np.stack(rows["features"].tolist()), manifest, file)
