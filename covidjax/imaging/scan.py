"""The files of one scan, and detection of their format."""

import dataclasses
import re
from pathlib import Path

import numpy as np

RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
# A format that has a header file and a data file is listed by the header's suffix only.
ANALYZE_SUFFIXES = (".hdr",)
NRRD_SUFFIXES = (".nrrd", ".nhdr")
ITK_SUFFIXES = (*NRRD_SUFFIXES, ".mha", ".mhd")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + ANALYZE_SUFFIXES + ITK_SUFFIXES
ARRAY_SUFFIXES = (".npy",)
NON_DICOM_SUFFIXES = RASTER_SUFFIXES + VOLUME_SUFFIXES + ARRAY_SUFFIXES
IMAGE_SUFFIXES = NON_DICOM_SUFFIXES + DICOM_SUFFIXES
MAX_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Scan:
    """One image or volume, on disk or in memory.

    Attributes:
        path: The file. For a DICOM series, the path that identifies it in messages and outputs.
        series_files: The files of a DICOM series from head to feet; empty for a single file.
        mask: The file of its lung mask, if it has one.
        frames: If a DICOM file has several stacks, the indices of this one's frames; else empty.
        array: The pixels of a scan in memory, whose ``path`` is only a name.
    """

    path: Path
    series_files: tuple[Path, ...] = ()
    mask: Path | None = None
    frames: tuple[int, ...] = ()
    array: np.ndarray | None = dataclasses.field(default=None, compare=False)

    @property
    def files(self) -> tuple[Path, ...]:
        return () if self.array is not None else self.series_files or (self.path,)

    @property
    def is_volume(self) -> bool:
        """Whether it is a DICOM series or stack, or has a volume format. No file is opened."""
        if self.array is not None:
            return self.array.ndim - has_channel_axis(self.array) > 2
        return bool(self.series_files or self.frames) or has_suffix(self.path, VOLUME_SUFFIXES)


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def has_channel_axis(array: np.ndarray) -> bool:
    return array.ndim >= 3 and array.shape[-1] <= MAX_CHANNELS


def is_dicom(path: Path) -> bool:
    """Check for the ``DICM`` prefix or, in files without a preamble, a tag of group 2 or 8."""
    with path.open("rb") as file:
        prefix = file.read(132)
    if prefix[128:] == b"DICM":
        return True
    if not re.match(rb"[\x02\x08]\0[\0-\x20]\0", prefix):
        return False
    # The voxels in the data file of a header can begin with the same bytes.
    is_analyze_data = has_suffix(path, (".img",)) and path.with_suffix(".hdr").is_file()
    return not (is_analyze_data or has_suffix(path, (".raw",)))
