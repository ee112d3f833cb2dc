"""Opening a scan or a mask with the reader for its file format."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from covidjax.errors import InputError
from covidjax.imaging import scan
from covidjax.imaging.data_files import find_data_files
from covidjax.imaging.readers import array, hounsfield, raster
from covidjax.imaging.readers.stack import DecodeError, Stack
from covidjax.storage.path_text import escape_surrogates


class UnreadableImageError(InputError):
    """One scan cannot be read. ``reason`` gives the cause without the path."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        # A decoder's message may repeat the path, which for an archive is in the cache.
        self.reason = escape_surrogates(reason.replace(str(path), Path(path).name))


@contextlib.contextmanager
def wrap_read_errors(path: str | Path) -> Iterator[None]:
    """Convert any exception in the context to an ``UnreadableImageError`` for ``path``."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Exception as error:  # each decoder has its own exception types
        reason = getattr(error, "strerror", None) or str(error) or "the image is corrupt"
        raise UnreadableImageError(path, " ".join(reason.split())) from error


def open_scan(source: scan.Scan) -> Stack:
    """Open a scan's array, or else its files."""
    if source.array is not None:
        return array.open_array(source.array)
    return open_stack(source.files, source.frames)


def open_stack(
    files: tuple[Path, ...], frames: tuple[int, ...] = (), is_mask: bool = False
) -> Stack:
    """Open one file, or the files of a DICOM series. The slow imports are made only if needed.

    Args:
        files: A scan's ``files``.
        frames: A scan's ``frames``.
        is_mask: Whether to read the values as labels, without units, window or polarity.
    """
    path = files[0]
    if not path.stat().st_size:
        raise DecodeError("the file is empty")
    if scan.has_suffix(path, (".zip",)):
        raise DecodeError("it is a zip archive; unpack it, and list its directory instead")
    if scan.has_suffix(path, scan.VOLUME_SUFFIXES):
        stack = _open_volume(path, is_mask)
        return stack if is_mask else hounsfield.infer_units(stack, is_likely_ct=True)
    if scan.has_suffix(path, scan.ARRAY_SUFFIXES):
        return array.open_stack(path, is_mask)
    if scan.is_dicom(path):
        from covidjax.imaging.readers import dicom

        return dicom.open_stack(files, frames, is_mask)
    return raster.open_stack(path, is_mask)


def _open_volume(path: Path, is_mask: bool) -> Stack:
    find_data_files(path)  # raises before a library opens a missing or forbidden data file
    if scan.has_suffix(path, scan.ITK_SUFFIXES):
        from covidjax.imaging.readers import itk

        return itk.open_stack(path, is_mask)
    from covidjax.imaging.readers import nifti

    return nifti.open_stack(path)
