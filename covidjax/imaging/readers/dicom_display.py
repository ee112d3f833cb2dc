"""The value transforms and display shutters of DICOM PS3.3, sections C.11 and C.7.6.11."""

from typing import Any

import cv2
import numpy as np

from covidjax.imaging.readers.dicom_header import get_frame_attribute, get_text, pydicom

# A window or VOI LUT misses the pixels if it resolves fewer of them, or saturates more at one end.
MIN_RESOLVED_FRACTION = 0.02
MAX_SATURATED_FRACTION = 0.95
SIGMOID_SATURATION = 0.999
MIN_SHUTTER_OPENING = 0.01  # of the image; writers fill the tags of an unused shutter with zeros


def get_group_item(dicom: pydicom.Dataset, frame_index: int, sequence_keyword: str) -> Any:
    """Return a frame's item of a functional group, or else the top-level dataset."""
    frame_groups = dicom.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1]
    groups = [*frame_groups, *dicom.get("SharedFunctionalGroupsSequence", [])]
    return next((item for group in groups for item in group.get(sequence_keyword, [])), dicom)


def apply_modality_transform(
    stored_values: np.ndarray, dicom: pydicom.Dataset, frame_index: int
) -> np.ndarray:
    """Apply the modality LUT, or else the rescale slope and intercept."""
    if luts := dicom.get("ModalityLUTSequence"):
        return _apply_lut(stored_values, luts[0])
    slope = get_frame_attribute(dicom, frame_index, "RescaleSlope")
    intercept = get_frame_attribute(dicom, frame_index, "RescaleIntercept")
    values = np.multiply(stored_values, float(slope or 1), dtype=np.float32)
    if intercept:
        values += float(intercept)
    return values


def has_voi_transform(dicom: pydicom.Dataset, frame_index: int) -> bool:
    """Return whether the frame has a VOI LUT, or a window of a valid width."""
    return bool(np.isfinite(apply_voi_transform(np.zeros(1), dicom, frame_index)[1]).all())


def apply_voi_transform(
    values: np.ndarray, dicom: pydicom.Dataset, frame_index: int
) -> tuple[np.ndarray, tuple[float, float]]:
    """Apply the first value-of-interest (VOI) LUT, or else the first window.

    pydicom's implementation is not used, because it inverts images with a negative rescale slope.

    Returns:
        The transformed values, and the two outputs at which the transform saturates.
    """
    if luts := get_frame_attribute(dicom, frame_index, "VOILUTSequence"):
        entries = _read_lut_entries(luts[0])
        return _apply_lut(values, luts[0]), (entries.min(), entries.max())
    centers = get_frame_attribute(dicom, frame_index, "WindowCenter")
    widths = get_frame_attribute(dicom, frame_index, "WindowWidth")
    center = float(np.ravel(centers or 0)[0])
    width = float(np.ravel(widths or 0)[0])
    voi_function = get_frame_attribute(dicom, frame_index, "VOILUTFunction")
    if voi_function not in ("SIGMOID", "LINEAR_EXACT"):
        center -= 0.5
        width -= 1
    if centers is None or width <= 0:
        return values, (-np.inf, np.inf)
    normalized = (values - center) / width
    if voi_function == "SIGMOID":
        return np.tanh(2 * normalized), (-SIGMOID_SATURATION, SIGMOID_SATURATION)
    return np.clip(normalized, -0.5, 0.5), (-0.5, 0.5)


def is_voi_transform_usable(sample: np.ndarray, dicom: pydicom.Dataset, frame_index: int) -> bool:
    """Return whether the window or VOI LUT resolves a flat ``sample`` of modality values."""
    if not sample.size:
        return False
    # The extremes are often collimation or direct exposure, which a correct window saturates.
    interior = sample[(sample > sample.min()) & (sample < sample.max())]
    outputs, (low, high) = apply_voi_transform(
        interior if interior.size else sample, dicom, frame_index
    )
    black, white = np.mean(outputs <= low), np.mean(outputs >= high)
    is_resolved = 1 - black - white >= MIN_RESOLVED_FRACTION or not interior.size
    return bool(is_resolved and max(black, white) <= MAX_SATURATED_FRACTION)


def is_inverted(header: pydicom.Dataset) -> bool:
    """Return whether low values display as white. Both attributes together still invert once."""
    polarity = {
        get_text(header, "PhotometricInterpretation"),
        get_text(header, "PresentationLUTShape"),
    }
    return "MONOCHROME1" in polarity or "INVERSE" in polarity


def make_padding_mask(stored_values: np.ndarray, header: pydicom.Dataset) -> np.ndarray:
    declared = [header.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers often store these with the wrong signedness; the cast preserves their bit patterns.
    bounds = np.array([bound for bound in declared if bound is not None])
    bounds = bounds.astype(stored_values.dtype)
    return (bounds.min() <= stored_values) & (stored_values <= bounds.max())


def make_shutter_mask(dicom: pydicom.Dataset, frame_index: int) -> np.ndarray | None:
    """Return the pixels that the display shutters hide, or None if there is no valid shutter."""
    shutter = get_group_item(dicom, frame_index, "FrameDisplayShutterSequence")
    shapes = get_text(shutter, "ShutterShape")
    if not shapes:
        return None

    def get_numbers(*keywords: str) -> list[int]:
        values = (shutter.get(keyword) for keyword in keywords)
        return [int(item) for value in values if value is not None for item in np.ravel(value)]

    rows, columns = np.ogrid[1 : dicom.Rows + 1, 1 : dicom.Columns + 1]  # the tags count from 1
    openings = []
    row_edges = get_numbers("ShutterUpperHorizontalEdge", "ShutterLowerHorizontalEdge")
    column_edges = get_numbers("ShutterLeftVerticalEdge", "ShutterRightVerticalEdge")
    if "RECTANGULAR" in shapes and len(row_edges + column_edges) == 4:
        (top, bottom), (left, right) = sorted(row_edges), sorted(column_edges)
        openings.append((top <= rows) & (rows <= bottom) & (left <= columns) & (columns <= right))
    circle = get_numbers("CenterOfCircularShutter", "RadiusOfCircularShutter")
    if "CIRCULAR" in shapes and len(circle) == 3:
        openings.append((rows - circle[0]) ** 2 <= circle[2] ** 2 - (columns - circle[1]) ** 2)
    vertices = get_numbers("VerticesOfThePolygonalShutter")
    if "POLYGONAL" in shapes and len(vertices) >= 6 and len(vertices) % 2 == 0:
        points = np.array(vertices, np.int32).reshape(-1, 2)[:, ::-1] - 1  # OpenCV's (x, y)
        canvas = np.zeros((dicom.Rows, dicom.Columns), np.uint8)
        openings.append(cv2.fillPoly(canvas, [points], (1,)) > 0)
    openings = [opening for opening in openings if opening.mean() >= MIN_SHUTTER_OPENING]
    return ~np.all(openings, axis=0) if openings else None


def _read_lut_entries(lut: pydicom.Dataset) -> np.ndarray:
    entries = lut.LUTData
    if isinstance(entries, bytes):
        is_16_bit = len(entries) >= 2 * (lut.LUTDescriptor[0] or 65536)  # a count of 0 means 2¹⁶
        entries = np.frombuffer(entries, "<u2" if is_16_bit else "u1")
    return np.array(entries, np.float32, ndmin=1)


def _apply_lut(values: np.ndarray, lut: pydicom.Dataset) -> np.ndarray:
    """Map ``values`` through the lookup table ``lut``, clamping them to its input range."""
    indices = np.rint(values).astype(np.int32) - lut.LUTDescriptor[1]
    return _read_lut_entries(lut).take(indices, mode="clip")
