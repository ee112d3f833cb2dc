"""DICOM pixel decoding, through the grayscale pipeline of DICOM PS3.3, section C.11."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from covidjax.imaging.geometry import AxisTransform
from covidjax.imaging.readers import dicom_display, dicom_geometry, dicom_header, hounsfield
from covidjax.imaging.readers.dicom_header import get_frame_attribute, get_text, pydicom
from covidjax.imaging.readers.stack import (
    AIR_THRESHOLD_HU,
    LUMA_WEIGHTS,
    DecodeError,
    Stack,
    check_finite,
    check_size,
    sample_pixels,
)

MAX_SAMPLED_SLICES = 3
# The RescaleType terms of PS3.3, C.11.1.1.2 that name another quantity. "US" means unspecified.
OTHER_RESCALE_TYPES = {"OD", "MGML", "MG/ML", "Z_EFF", "ED", "EDW", "PCT"}


def open_stack(paths: Sequence[Path], frames: Sequence[int] = (), is_mask: bool = False) -> Stack:
    """Open one single- or multi-frame file, or a series whose ``paths`` run from head to feet.

    Args:
        paths: The files.
        frames: The indices of the frames to read, in any order. The default is all frames.
        is_mask: Whether the values are labels, which get no units, window or polarity.
    """
    with _wrap_decode_errors(paths, 0):
        header = dicom_header.read_header(paths[0])
        if not dicom_header.is_image(header):
            raise DecodeError("it is a DICOM object without an image")
        frame_count = len(frames) or int(header.get("NumberOfFrames") or 1)
        check_size(header.Rows * header.Columns, frame_count * len(paths))
        frame_order = list(frames or range(frame_count))
        z_positions = {index: dicom_header.get_z_position(header, index) for index in frame_order}
        has_positions = None not in z_positions.values()
        if has_positions:
            frame_order.sort(key=lambda frame_index: -(z_positions[frame_index] or 0))
        display_transform = None
        if dicom_geometry.get_slice_transform(header, frame_order[0]) is None:
            display_transform = dicom_geometry.get_patient_orientation_transform(header)
        format_name = f"DICOM {header.file_meta.TransferSyntaxUID.name} {header.BitsStored}"

    @functools.lru_cache(maxsize=1)
    def read_file(file_index: int) -> pydicom.Dataset:
        return dicom_header.read_header(paths[file_index], with_pixels=True)

    @functools.lru_cache(maxsize=MAX_SAMPLED_SLICES)
    def decode_frame(file_index: int, frame_index: int) -> np.ndarray:
        return check_finite(_decode_pixels(read_file(file_index), frame_index))

    def read_slice(slice_index: int, applies_voi: bool = False, sign: int = 1) -> np.ndarray:
        file_index, offset = divmod(slice_index, frame_count)
        frame_index = frame_order[offset]
        with _wrap_decode_errors(paths, file_index):
            dicom = read_file(file_index)
            stored_values = decode_frame(file_index, frame_index)
            values = _transform_values(stored_values, dicom, frame_index, applies_voi, sign)
            transform = dicom_geometry.get_slice_transform(dicom, frame_index) or display_transform
            return transform.apply_to(values) if transform else values

    def get_z_position(slice_index: int) -> float:
        file_index, offset = divmod(slice_index, frame_count)
        with _wrap_decode_errors(paths, file_index):
            z_position = dicom_header.get_z_position(read_file(file_index), frame_order[offset])
            if z_position is None:
                raise DecodeError(
                    f"slice {slice_index + 1} has no ImagePositionPatient, unlike the rest of its "
                    "series; export the series again"
                )
            return z_position

    stack = Stack(
        slice_count=frame_count * len(paths),
        read_slice=read_slice,
        format_name=format_name,
        units="display",
        get_z_position=get_z_position if has_positions else None,
        read_grid=lambda: dicom_geometry.read_grid(paths, frame_order),
        display_transform=display_transform,
    )
    if display_transform not in (None, AxisTransform()):
        inference = "were rotated or flipped according to PatientOrientation"
        stack = stack._replace(inferences=(inference,))
    if is_mask or not _is_grayscale(header):
        return stack
    with _wrap_decode_errors(paths[:1], 0):
        return _select_value_transform(stack, read_slice, header, frame_order[frame_count // 2])


def _select_value_transform(
    stack: Stack, read_slice: Callable[..., np.ndarray], header: pydicom.Dataset, frame_index: int
) -> Stack:
    """Return ``stack`` in Hounsfield units, or else as displayed. One choice serves all slices."""
    is_ct = dicom_header.get_modality(header) == "ct" and _has_hounsfield_range(header, frame_index)
    applies_voi = dicom_display.has_voi_transform(header, frame_index)
    sign = -1 if dicom_display.is_inverted(header) else 1
    inferences = list(stack.inferences)
    if is_ct or applies_voi:
        indices = hounsfield.select_sample_indices(stack.slice_count, MAX_SAMPLED_SLICES)
        sample = np.concatenate([sample_pixels(read_slice(index)) for index in indices])
    if is_ct:
        offset = _find_hounsfield_offset(sample, header, frame_index)
        if offset is not None:  # bone is then bright, whatever the display attributes
            return hounsfield.convert_to_hounsfield(stack, offset)
        read_stored_slice = functools.partial(read_slice, sign=sign)
        stack = stack._replace(read_stored_slice=read_stored_slice, is_negated=sign < 0)
        inferences.append("are CT images that are not in Hounsfield units")
    if applies_voi and not dicom_display.is_voi_transform_usable(sample, header, frame_index):
        applies_voi = False
        inferences.append("have a window or VOI LUT that misses their pixels, which was ignored")
    read_displayed = functools.partial(read_slice, applies_voi=applies_voi, sign=sign)
    stack = stack._replace(read_slice=read_displayed, inferences=tuple(inferences))
    if not (is_ct and applies_voi):
        return stack
    # A CT capture's window stands in for the CT window, so its ends are black and white.
    _, bounds = dicom_display.apply_voi_transform(sample, header, frame_index)
    low, high = sorted(sign * float(bound) for bound in bounds)
    return stack._replace(
        units="windowed", read_slice=lambda index: (read_displayed(index) - low) / (high - low)
    )


@contextlib.contextmanager
def _wrap_decode_errors(paths: Sequence[Path], file_index: int) -> Iterator[None]:
    """Re-raise any error as a ``DecodeError`` that names the file if it is part of a series.

    pydicom's messages are discarded, because they may quote the header.
    """
    prefix = f"in {paths[file_index].name}, " if len(paths) > 1 else ""
    try:
        yield
    except DecodeError as error:
        raise DecodeError(f"{prefix}{error}") from None
    except Exception as error:  # each decoder raises different exception types
        reason = getattr(error, "strerror", None) or "the DICOM file is corrupt or truncated"
        raise DecodeError(f"{prefix}{reason}") from None


def _is_grayscale(header: pydicom.Dataset) -> bool:
    return get_text(header, "PhotometricInterpretation").startswith("MONOCHROME")


def _has_hounsfield_range(header: pydicom.Dataset, frame_index: int) -> bool:
    """Distinguish a CT slice from an 8-bit, already windowed export of one."""
    intercept = float(get_frame_attribute(header, frame_index, "RescaleIntercept") or 0)
    return header.BitsAllocated > 8 or intercept < AIR_THRESHOLD_HU


def _find_hounsfield_offset(
    sample: np.ndarray, header: pydicom.Dataset, frame_index: int
) -> int | None:
    """Return the offset of a CT image's modality values from Hounsfield units, or None."""
    rescale = dicom_display.get_group_item(header, frame_index, "PixelValueTransformationSequence")
    rescale_type = get_text(rescale, "RescaleType")
    if rescale_type in OTHER_RESCALE_TYPES:
        return None
    offset = hounsfield.find_hounsfield_offset(sample, is_likely_ct=True)
    if offset is not None:
        return offset
    # The pixels are inconclusive, as in a slice without air, so the header decides.
    is_capture = "Secondary Capture" in dicom_header.get_sop_class_name(header)
    is_declared = rescale_type.startswith("HU") or not (rescale_type or is_capture)
    intercept = float(get_frame_attribute(header, frame_index, "RescaleIntercept") or 0)
    return 0 if is_declared and (intercept < AIR_THRESHOLD_HU or (sample < 0).any()) else None


def _transform_values(
    stored_values: np.ndarray,
    dicom: pydicom.Dataset,
    frame_index: int,
    applies_voi: bool,
    sign: int,
) -> np.ndarray:
    """Return a new (height, width) array in which padding and shuttered pixels are NaN."""
    if _is_grayscale(dicom):
        values = dicom_display.apply_modality_transform(stored_values, dicom, frame_index)
        if applies_voi:
            values, _ = dicom_display.apply_voi_transform(values, dicom, frame_index)
        if sign < 0:
            values = -values
        if dicom.get("PixelPaddingValue") is not None:
            values[dicom_display.make_padding_mask(stored_values, dicom)] = np.nan
    else:
        colors = stored_values
        if get_text(dicom, "PhotometricInterpretation") == "PALETTE COLOR":
            colors = pydicom.pixels.apply_color_lut(stored_values, dicom)
        values = colors[..., :3] @ LUMA_WEIGHTS
    if (is_hidden := dicom_display.make_shutter_mask(dicom, frame_index)) is not None:
        values[is_hidden] = np.nan
    return values


def _decode_pixels(dicom: pydicom.Dataset, frame_index: int) -> np.ndarray:
    transfer_syntax = dicom.file_meta.TransferSyntaxUID
    try:
        return pydicom.pixels.pixel_array(dicom, index=frame_index)
    except NotImplementedError:
        name = transfer_syntax.name if transfer_syntax.is_transfer_syntax else "unknown"
        raise DecodeError(
            f"its transfer syntax ({name}) is not supported; export it uncompressed"
        ) from None
    except RuntimeError:
        if transfer_syntax == pydicom.uid.JPEGExtended12Bit and dicom.BitsStored > 8:
            raise DecodeError(
                "12-bit JPEG requires a GPL-licensed plugin: pip install pylibjpeg-libjpeg"
            ) from None
        raise
