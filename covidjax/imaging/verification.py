"""Integrity checks of a scan's files, which run before any long computation."""

from typing import NamedTuple

from covidjax.imaging.decoding import open_scan, wrap_read_errors
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.readers import raster
from covidjax.imaging.readers.stack import Units, check_equal_shapes
from covidjax.imaging.scan import Scan


class ScanSummary(NamedTuple):
    """What the reader decided about a scan. It depends on no option, so it is cached.

    Attributes:
        units: The stack's units.
        has_stored_values: Whether ``pixel_range`` replaces those by the stored values.
        slice_count: The number of slices.
        inferences: The stack's inferences.
    """

    units: Units = "stored"
    has_stored_values: bool = False
    slice_count: int = 1
    inferences: tuple[str, ...] = ()


def check_header(scan: Scan) -> None:
    """Raise if a single file is missing or exceeds the size limits, which its header shows."""
    with wrap_read_errors(scan.path):
        if not scan.is_volume:
            open_scan(scan)


def verify_scan(scan: Scan) -> ScanSummary:
    """Raise if any slice or the mask is corrupt. PNG and JPEG files are not fully decoded."""
    with wrap_read_errors(scan.path):
        if scan.mask:
            stack = read_slices(scan, Preprocessing().with_masking(True)).stack
        elif scan.is_volume or not scan.files or not raster.verify_file_without_decoding(scan.path):
            stack = open_scan(scan)
            check_equal_shapes(map(stack.read_slice, range(stack.slice_count)))
        else:
            return ScanSummary()
    has_stored_values = stack.read_stored_slice is not None
    return ScanSummary(stack.units, has_stored_values, stack.slice_count, stack.inferences)
