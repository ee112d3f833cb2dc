"""The dataset types that every kind of input is loaded as.

A ``Dataset`` is either a ``ScanDataset`` or a ``FeatureTable``. Validation checks and hashes the
samples, and returns ``ValidatedScans`` or a ``ValidatedTable``, which is what training requires.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from covidjax.core import inputs
from covidjax.data.labels import normalize_class_name
from covidjax.data.read_options import ReadOptions
from covidjax.errors import InputError, format_list
from covidjax.imaging.preprocessing import Preprocessing
from covidjax.imaging.scan import Scan
from covidjax.storage.cache import hash_values

ORIGIN_COLUMNS = ("source", "modality")  # the columns that say where a scan comes from
FOLD_COLUMN = "fold"
# The fields, of any dataset type, that have one entry per row.
ROW_FIELDS = (
    "line_numbers",
    "duplicate_group_ids",
    "series_files",
    "frames",
    "index_errors",
    "arrays",
    "features",
    "content_hashes",
)
DatasetT = TypeVar("DatasetT", bound="Dataset")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The metadata of a set of samples, and the base class of ``load_dataset``'s results.

    Attributes:
        rows: One row per sample, with text columns: ``path``, and where known ``label``,
            ``patient``, ``split`` and the manifest's other columns.
        root: The directory that relative paths are resolved against.
        name: The base name of the source, for the command line in reports.
        read_options: The options that it was loaded with.
        line_numbers: Each row's line in its manifest, if it has a manifest.
        duplicate_group_ids: An integer that is equal for duplicate samples, if those are known
            from a search or from a table's file.
        disk_paths: The file of each ``root / path`` that is only shown; see ``display_paths``.
        notes: Sentences that count what was left out or inferred, which a report must show.
    """

    SAMPLE_NOUN: ClassVar[str] = "samples"

    rows: pd.DataFrame
    root: Path = Path()
    _: dataclasses.KW_ONLY
    name: str = "DATA"
    read_options: ReadOptions = ReadOptions()
    line_numbers: np.ndarray | None = None
    duplicate_group_ids: np.ndarray | None = None
    disk_paths: Mapping[Path, Path] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @staticmethod
    def from_arrays(images: Any, labels: Any = None, patients: Any = None) -> "Dataset":
        """Make a dataset of scans in memory. They are read as the equivalent files would be.

        Args:
            images: A sequence of arrays, or one array whose first axis is the scans. Each is
                (height, width), (height, width, RGB) or (slices, height, width), with bone bright,
                in any intensity range. A (rows, feature_count) matrix or DataFrame gives a
                feature table. A sequence of paths is also accepted.
            labels: Each scan's class.
            patients: Each scan's patient id.
        """
        from covidjax.data.sources.in_memory import load_arrays

        return load_arrays(images, labels, patients)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Dataset({self.describe()})"

    @property
    def files(self) -> list[Path]:
        return [self.get_file(path) for path in self.rows["path"]]

    def get_file(self, path: str) -> Path:
        """Return the file on disk for a cell of the column ``path`` or ``mask``."""
        file = self.root / path
        return self.disk_paths.get(file, file)

    @property
    def classes(self) -> list[str]:
        return sorted(self.rows["label"].unique())

    @property
    def listing_hash(self) -> str:
        """A hash of the samples' paths, labels and patients. It reads no file."""
        return hash_values([list(self.rows.get(name, ())) for name in ("path", "label", "patient")])

    @property
    def has_patients(self) -> bool:
        return "patient" in self.rows

    @property
    def has_volumes(self) -> bool:
        return False

    @property
    def missing_patient_id_count(self) -> int:
        return int((self.rows["patient"] == "").sum()) if self.has_patients else len(self)

    @property
    def patient_indices(self) -> np.ndarray:
        """Each row's patient, numbered from 0. A row without a patient id gets its own number."""
        if not self.has_patients:
            return np.arange(len(self), dtype=np.int32)
        patient_ids = self.rows["patient"]
        unique_codes = -1 - np.arange(len(self))
        codes = np.where(patient_ids == "", unique_codes, pd.factorize(patient_ids)[0])
        return pd.factorize(codes)[0].astype(np.int32)

    @property
    def groups(self) -> np.ndarray:
        """The patients, merged where they share a duplicate. No generated split divides one."""
        patients = self.patient_indices
        if self.duplicate_group_ids is None:
            return patients
        duplicate_nodes = len(self) + pd.factorize(self.duplicate_group_ids)[0]
        edges = np.array([patients, duplicate_nodes])
        components = label_connected_components(edges, 2 * len(self))
        return pd.factorize(components[patients])[0].astype(np.int32)

    @property
    def is_grouped(self) -> bool:
        """Whether the data has patient ids or any group of several rows."""
        return self.has_patients or len(np.unique(self.groups)) < len(self)

    def label_indices(self, classes: list[str]) -> np.ndarray:
        """Return the index of each row's label in ``classes``."""
        class_indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
        indices = {name: class_indices.get(normalize_class_name(name)) for name in self.classes}
        if unknown := [name for name, index in indices.items() if index is None]:
            raise InputError(
                f"The labels {format_list(unknown)} are not among the classes "
                f"{format_list(classes)}. Rename those labels or remove their rows."
            )
        return self.rows["label"].map(indices).to_numpy(np.int32)

    def in_split(self, name: str) -> np.ndarray:
        """Return a mask of the rows whose given split is ``name``: train, val or test."""
        if "split" not in self.rows:
            return np.zeros(len(self), bool)
        return (self.rows["split"] == name).to_numpy()

    def subset(self, selection: np.ndarray) -> Self:
        """Return the rows that a boolean mask or an array of indices selects."""
        arrays: dict[str, Any] = {
            name: value[selection]
            for name, value in vars(self).items()
            if name in ROW_FIELDS and value is not None
        }
        rows = self.rows.iloc[selection].reset_index(drop=True)
        return dataclasses.replace(self, rows=rows, **arrays)

    def drop_patient_ids(self) -> Self:
        """Return a copy without the ``patient`` column, for a split by image."""
        return dataclasses.replace(self, rows=self.rows.drop(columns="patient", errors="ignore"))

    def convert_type(self, dataset_type: type[DatasetT], **values: Any) -> DatasetT:
        """Return a ``dataset_type`` with the given field ``values`` and this dataset's others."""
        names = {field.name for field in dataclasses.fields(dataset_type)}
        inherited = {name: value for name, value in vars(self).items() if name in names}
        return dataset_type(**inherited | values)

    def describe_rows(self, selection: np.ndarray) -> str:
        """Identify rows in a message, by their manifest line numbers or else by their paths."""
        if self.line_numbers is None:
            return format_list(self.rows["path"].iloc[selection], 4)
        return "row " + format_list(np.unique(self.line_numbers[selection]))

    def describe(self) -> str:
        """Return one line with the counts of samples, patients and each class."""
        text = f"{len(self)} {self.SAMPLE_NOUN}"
        if len(self) and not self.missing_patient_id_count:
            text += f" of {self.patient_indices.max() + 1} patients"
        if "label" in self.rows:
            counts = self.rows["label"].value_counts().sort_index()
            text += ": " + format_list(f"{count} {name}" for name, count in counts.items())
        return text


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScanDataset(Dataset):
    """Images and volumes.

    Attributes:
        series_files: If the data has DICOM files, an object array with the paths of each row
            that is a series, from head to feet.
        frames: Likewise, the frame indices of each row that is part of a multi-frame file.
        index_errors: Likewise, why a row must not be used although its files may decode, or "".
        arrays: If the data has scans in memory, an object array with each row's pixels or None.
        preprocessing: The steps that turn each scan into images.
    """

    SAMPLE_NOUN: ClassVar[str] = "images"

    series_files: np.ndarray | None = None
    frames: np.ndarray | None = None
    index_errors: np.ndarray | None = None
    arrays: np.ndarray | None = None
    preprocessing: Preprocessing = Preprocessing()

    def drop_unused_masks(self) -> Self:
        """For whole images: drop masks that no step applies, so they are not verified or hashed."""
        if self.preprocessing.is_masked or isinstance(self, ValidatedScans):
            return self
        return dataclasses.replace(self, rows=self.rows.drop(columns="mask", errors="ignore"))

    @property
    def has_volumes(self) -> bool:
        return any(scan.is_volume for scan in self.scans)

    @property
    def scans(self) -> list[Scan]:
        series_files = [()] * len(self) if self.series_files is None else self.series_files
        frames = [()] * len(self) if self.frames is None else self.frames
        arrays = [None] * len(self) if self.arrays is None else self.arrays
        masks = self.rows.get("mask", [""] * len(self))
        return [
            Scan(
                file,
                series_files=tuple(self.root / path for path in paths or ()),
                mask=self.get_file(mask) if mask else None,
                frames=frame_indices or (),
                array=array,
            )
            for file, paths, mask, frame_indices, array in zip(
                self.files, series_files, masks, frames, arrays, strict=True
            )
        ]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeatureTable(Dataset):
    """Precomputed feature vectors.

    Attributes:
        features: Shape (rows, feature_count). Float64 if the source is, and else float32.
        feature_names: The names of the feature columns; empty if the file has none.
    """

    SAMPLE_NOUN: ClassVar[str] = "feature rows"

    features: np.ndarray
    feature_names: tuple[str, ...] = ()

    def round_features(self, offsets: Sequence[float] | None) -> "FeatureTable":
        """Return a float32 table, with each column's offset subtracted before the rounding."""
        features = inputs.round_features(self.features, np.array(offsets or 0.0))
        return self.convert_type(FeatureTable, features=features)

    def compute_offsets(self, head_config: object = None) -> list[float] | None:
        """Return ``core.inputs.compute_column_offsets``, or None if all are 0."""
        offsets = inputs.compute_column_offsets(self.features, np.ones(len(self)), head_config)
        return offsets.tolist() if offsets.any() else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Validated(Dataset):
    """Adds ``content_hashes``, the hash of each sample's files or feature vector."""

    content_hashes: np.ndarray

    @property
    def fingerprint(self) -> str:
        """A hash of the samples' content and labels."""
        return hash_values(self.content_hashes, self.label_indices(self.classes))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ValidatedScans(_Validated, ScanDataset):
    """Scans whose files have been verified and hashed."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ValidatedTable(_Validated, FeatureTable):
    """A feature table whose rows have been hashed."""


ValidatedDataset = ValidatedScans | ValidatedTable
ValidatedT = TypeVar("ValidatedT", ValidatedScans, ValidatedTable, ValidatedDataset)


def label_connected_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected-component label. ``edges`` has shape (2, edge_count)."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def concatenate_datasets(datasets: list[ScanDataset]) -> ScanDataset:
    """Concatenate the rows and the notes, with paths relative to the working directory."""
    tables = [pd.DataFrame({"path": []}, dtype=str)]
    all_scans: list[Scan] = []
    index_errors: list[str] = []
    for dataset in datasets:
        scans = dataset.scans
        table = dataset.rows.copy()
        for name in table.columns.intersection(["path", "mask"]):
            table[name] = [path and (dataset.root / path).as_posix() for path in table[name]]
        tables.append(table)
        all_scans += scans
        index_errors.extend(
            [""] * len(scans) if dataset.index_errors is None else dataset.index_errors
        )
    return ScanDataset(
        pd.concat(tables, ignore_index=True).fillna(""),
        series_files=np.fromiter((scan.series_files for scan in all_scans), object),
        frames=np.fromiter((scan.frames for scan in all_scans), object),
        index_errors=np.array(index_errors, object),
        arrays=np.fromiter((scan.array for scan in all_scans), object),
        disk_paths={key: file for item in datasets for key, file in item.disk_paths.items()},
        notes=tuple(note for dataset in datasets for note in dataset.notes),
    )
