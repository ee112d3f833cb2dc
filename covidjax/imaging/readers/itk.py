"""NRRD and MetaImage files, through SimpleITK."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK

from covidjax.imaging.geometry import LPS_TO_RAS
from covidjax.imaging.readers import volume
from covidjax.imaging.readers.stack import DecodeError, Stack, check_size
from covidjax.imaging.scan import NRRD_SUFFIXES, has_suffix
from covidjax.storage.path_text import SURROGATE_PATTERN


def open_stack(path: Path, is_mask: bool = False) -> Stack:
    """Open a single-volume file, with its values as stored. A mask's layers are merged."""
    is_nrrd = has_suffix(path, NRRD_SUFFIXES)
    format_name = "NRRD" if is_nrrd else "MetaImage"
    if SURROGATE_PATTERN.search(str(path)):  # undecodable bytes, which SimpleITK cannot take
        raise DecodeError(f"the path of a {format_name} file must be valid UTF-8; rename it")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    with _wrap_decode_errors(format_name):
        reader.ReadImageInformation()
    shape, layer_count = reader.GetSize(), reader.GetNumberOfComponents()
    if layer_count > 1 and not is_mask:
        shape = (*(*shape, 1)[:3], layer_count)
    layout = volume.make_layout(shape, _read_affine(reader), "mm")
    check_size(shape[0] * shape[1], (*shape, 1)[2] * layer_count)
    with _wrap_decode_errors(format_name):
        voxels = SimpleITK.GetArrayFromImage(reader.Execute())
    if layer_count > 1:  # 3D Slicer stores overlapping segments in layers
        voxels = voxels.max(axis=-1)
    return volume.make_stack(voxels.T, layout, format_name)


def _read_affine(reader: SimpleITK.ImageFileReader) -> np.ndarray:
    """Return the map from voxel indices to RAS coordinates. ITK's coordinates are LPS."""
    dimension = reader.GetDimension()
    steps = np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()
    count = min(dimension, 3)
    affine = np.eye(4)
    affine[:count, :count] = steps[:count, :count]
    affine[:count, 3] = reader.GetOrigin()[:count]
    return LPS_TO_RAS @ affine


@contextlib.contextmanager
def _wrap_decode_errors(format_name: str) -> Iterator[None]:
    """Replace ITK's messages, which quote its source paths and the header."""
    try:
        yield
    except RuntimeError:
        raise DecodeError(f"the {format_name} file is corrupt or truncated") from None
