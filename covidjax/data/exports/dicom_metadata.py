"""The attributes that selecting and grouping DICOM files needs, as a table."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from covidjax.imaging.scan import is_dicom
from covidjax.runtime.parallel import map_items_with_progress

if TYPE_CHECKING:
    import pydicom


class Record(NamedTuple):
    """The metadata of one file, or of one frame of an enhanced CT file.

    Attributes:
        file_index: The file's index in the argument of ``read_dicom_metadata``.
        frame_index: The frame's index, or -1 for a whole file.
        may_extend_to_chest: Whether it is tagged as abdominal, in a CT study of the chest too.
        is_slice: Whether it is one CT slice, which can be part of a volume.
        series: The series UID. For a frame, it identifies the file and the stack instead.
        geometry: The image's shape and axes.
        reconstruction: The series description and the convolution kernel.
        acquisition: Numbers that are equal within, and increase between, the passes of a series.
        depth: Increases from head to feet: in mm if ``has_position``, else the instance number.
    """

    file_index: int
    frame_index: int = -1
    skip_reason: str = ""
    is_unreadable: bool = False
    is_raw: bool = False
    is_secondary: bool = False
    may_extend_to_chest: bool = False
    is_slice: bool = False
    modality: str = ""
    patient_id: str = ""
    issuer: str = ""
    study: str = ""
    series: str = ""
    geometry: str = ""
    reconstruction: str = ""
    acquisition: tuple[int, int] = (0, 0)
    instance: str = ""
    instance_number: int = 0
    has_position: bool = False
    depth: float = 0.0


def read_dicom_metadata(files: list[Path]) -> pd.DataFrame:
    """Return a table of ``Record`` rows, with at least one for each file, in order."""
    # pydicom is slow to import, and must be imported before the threads start.
    from covidjax.imaging.readers import dicom_header

    def read_records(file_index: int) -> list[Record]:
        with contextlib.suppress(Exception):  # validation reports the file, with the cause
            if is_dicom(files[file_index]):
                return _parse_header(dicom_header.read_header(files[file_index]), file_index)
        return [Record(file_index, is_unreadable=True)]

    results = map_items_with_progress(read_records, range(len(files)), "Reading headers")
    return pd.DataFrame([record for records in results for record in records])


def _parse_header(header: "pydicom.Dataset", file_index: int) -> list[Record]:
    from covidjax.data.exports import dicom_content
    from covidjax.imaging.readers import dicom_header
    from covidjax.imaging.readers.dicom_header import get_frame_attribute, get_text

    qualifiers = header.get("IssuerOfPatientIDQualifiersSequence") or [header]
    file_record = Record(
        file_index,
        skip_reason=dicom_content.get_skip_reason(header),
        is_unreadable="BitsAllocated" not in header,  # the header is truncated
        is_raw=dicom_content.is_raw(header),
        is_secondary=dicom_content.is_secondary(header),
        may_extend_to_chest=dicom_content.may_extend_to_chest(header),
        modality=dicom_header.get_modality(header),
        patient_id=get_text(header, "PatientID"),
        issuer=get_text(header, "IssuerOfPatientID")
        or get_text(qualifiers[0], "UniversalEntityID"),
        study=get_text(header, "StudyInstanceUID"),
        series=get_text(header, "SeriesInstanceUID"),
        reconstruction=get_text(header, "SeriesDescription")
        + get_text(header, "ConvolutionKernel"),
        acquisition=(
            _parse_integer(header.get("SeriesNumber")),
            _parse_integer(header.get("AcquisitionNumber")),
        ),
        instance=get_text(header, "SOPInstanceUID"),
        instance_number=_parse_integer(header.get("InstanceNumber")),
    )
    if file_record.modality != "ct" or file_record.is_unreadable:
        return [file_record]

    def add_geometry(record: Record, frame_index: int) -> Record:
        orientation = dicom_header.get_orientation(header, frame_index)
        axes = None if orientation is None else orientation.round().astype(int).tolist()
        z_position = dicom_header.get_z_position(header, frame_index)
        return record._replace(
            is_slice=True,
            geometry=str((header.get("Rows"), header.get("Columns"), axes)),
            has_position=z_position is not None,
            depth=record.instance_number if z_position is None else -z_position,
        )

    def make_frame_record(index: int) -> Record:
        pass_numbers = ("TemporalPositionIndex", "FrameAcquisitionNumber")
        phase, acquisition = (
            _parse_integer(get_frame_attribute(header, index, key)) for key in pass_numbers
        )
        return file_record._replace(
            frame_index=index,
            skip_reason=dicom_content.get_skip_reason(header, index),
            series=f"{file_index}/{get_frame_attribute(header, index, 'StackID')}",
            acquisition=(phase, acquisition),
            instance_number=index,
        )

    frame_count = int(header.get("NumberOfFrames") or 1)
    if frame_count == 1:
        return [add_geometry(file_record, 0)]
    if len(header.get("PerFrameFunctionalGroupsSequence", ())) != frame_count:
        return [file_record]
    return [add_geometry(make_frame_record(index), index) for index in range(frame_count)]


def _parse_integer(value: Any) -> int:
    """Return 0 for a missing or malformed number, which does not make the image unreadable."""
    with contextlib.suppress(TypeError, ValueError):
        return int(value)
    return 0
