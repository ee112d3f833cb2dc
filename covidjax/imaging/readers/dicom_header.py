"""DICOM header parsing: modality, orientation, slice position and text attributes."""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

# The gdcm decoder runs ``import dl``, which breaks if the user has a module of that name.
_user_dl_module = sys.modules.get("dl")
sys.modules["dl"] = None  # type: ignore[assignment]
import pydicom  # noqa: E402

del sys.modules["dl"]
if _user_dl_module:
    sys.modules["dl"] = _user_dl_module
# pydicom's warnings and log messages quote header text, which may identify a patient.
warnings.filterwarnings("ignore", module="pydicom")
logging.getLogger("pydicom").propagate = False

XRAY_MODALITIES = {"CR", "DX", "RG", "DR", "XR"}
# The functional group sequence that holds each attribute in an enhanced multi-frame file.
FUNCTIONAL_GROUPS = {
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "VOILUTSequence": "FrameVOILUTSequence",
    **dict.fromkeys(("WindowCenter", "WindowWidth", "VOILUTFunction"), "FrameVOILUTSequence"),
    **dict.fromkeys(
        ("RescaleSlope", "RescaleIntercept", "RescaleType"), "PixelValueTransformationSequence"
    ),
    **dict.fromkeys(
        ("StackID", "TemporalPositionIndex", "FrameAcquisitionNumber"), "FrameContentSequence"
    ),
    "FrameType": "CTImageFrameTypeSequence",
    "AnatomicRegionSequence": "FrameAnatomySequence",
}


def read_header(path: Path, with_pixels: bool = False) -> pydicom.Dataset:
    """Read the DICOM file at ``path``, accepting legacy files without a preamble."""
    header = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit_vr = header.original_encoding[0]
        header.file_meta.TransferSyntaxUID = (
            pydicom.uid.ImplicitVRLittleEndian
            if is_implicit_vr
            else pydicom.uid.ExplicitVRLittleEndian
        )
    return header


def get_frame_attribute(header: pydicom.Dataset, frame_index: int, keyword: str) -> Any:
    """Return the first non-empty value of ``keyword`` for a frame, or None.

    The search order is per-frame functional groups, shared functional groups, top level.
    """
    frame_groups = header.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1]
    groups = [*frame_groups, *header.get("SharedFunctionalGroupsSequence", [])]
    items = [item for group in groups for item in group.get(FUNCTIONAL_GROUPS[keyword], [])]
    values = (item.get(keyword) for item in [*items, header])
    return next((value for value in values if value not in (None, "", [])), None)


def get_text(header: pydicom.Dataset, keyword: str) -> str:
    """Return the attribute ``keyword`` stripped and in upper case, or "" if it is missing."""
    return str(header.get(keyword) or "").strip().upper()


def get_sop_class_name(header: pydicom.Dataset) -> str:
    """Return a name such as "CT Image Storage", or "" if the file has no SOP class."""
    uid = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return uid.name if uid else ""


def get_modality(header: pydicom.Dataset) -> str:
    """Return "ct", "xray", or "" for any other or missing modality."""
    modality_code = get_text(header, "Modality")
    if modality_code == "CT" or (not modality_code and "CT Image" in get_sop_class_name(header)):
        return "ct"
    return "xray" if modality_code in XRAY_MODALITIES else ""


def get_orientation(header: pydicom.Dataset, frame_index: int = 0) -> np.ndarray | None:
    """Return the direction cosines of increasing column and row index, or None if missing.

    The shape is (2, 3), in LPS (left, posterior, superior) patient coordinates.
    """
    cosines = get_frame_attribute(header, frame_index, "ImageOrientationPatient")
    return None if cosines is None else np.array(cosines, float).reshape(2, 3)


def is_axial(header: pydicom.Dataset, frame_index: int = 0) -> bool:
    orientation = get_orientation(header, frame_index)
    return orientation is None or abs(np.cross(*orientation)).argmax() == 2


def get_z_position(header: pydicom.Dataset, frame_index: int = 0) -> float | None:
    """Return the slice's z position in mm, increasing toward the head, or None if missing."""
    position = get_frame_attribute(header, frame_index, "ImagePositionPatient")
    return None if position is None else float(position[2])


def is_image(header: pydicom.Dataset) -> bool:
    """Distinguish images, even truncated ones, from other objects such as structured reports."""
    sop_class_name = get_sop_class_name(header)
    if "Storage" in sop_class_name:
        return "Image Storage" in sop_class_name
    return "Rows" in header or "SeriesInstanceUID" not in header
