"""NIfTI files, and Analyze or NIfTI pairs of a ``.hdr`` and an ``.img`` file."""

from pathlib import Path
from typing import Any

import nibabel

from covidjax.imaging.readers import volume
from covidjax.imaging.readers.stack import DecodeError, Stack

SPATIAL_UNITS = {1: "meter", 2: "mm", 3: "micron"}  # by the low three bits of xyzt_units


def open_stack(path: Path) -> Stack:
    """Open a single-volume file, with its values as stored."""
    image: Any = nibabel.load(path, mmap=False)
    if image.get_data_dtype().kind not in "iuf":
        raise DecodeError(
            f"it has color channels or complex values (dtype {image.get_data_dtype()}); save one "
            "grayscale volume per file"
        )
    header, proxy = image.header, image.dataobj
    is_nifti = isinstance(image, nibabel.Nifti1Pair)  # the base class of all NIfTI images
    unit_code = int(header["xyzt_units"]) % 8 if is_nifti else 0
    layout = volume.make_layout(image.shape, image.affine, SPATIAL_UNITS.get(unit_code, "unknown"))
    return volume.make_stack(
        proxy.get_unscaled(),
        layout,
        "NIfTI" if is_nifti else "Analyze",
        has_position=is_nifti and bool(header["sform_code"] or header["qform_code"]),
        rescale=(float(proxy.slope), float(proxy.inter)),
    )
