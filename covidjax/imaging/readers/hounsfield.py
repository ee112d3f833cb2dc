"""Detection of Hounsfield units (HU) from the values at which air and soft tissue lie."""

import numpy as np

from covidjax.imaging.readers.stack import AIR_THRESHOLD_HU, Stack, sample_pixels

# Stored value minus HU: unsigned 12-bit data, none, unsigned 16-bit data, a rescale intercept that
# was applied twice, and shifted signed 12-bit data. The first is tested before 0, as its padding
# can resemble air.
OFFSETS = (1024, 0, 32768, -1024, 2048)
LUNG_RANGE_HU = (-950, -600)  # no padding value lies here
AIR_RANGE_HU = (-1100, -700)  # including aerated lung
VALLEY_RANGE_HU = (-600, -300)  # few voxels lie between lung and fat
TISSUE_RANGE_HU = (-150, 150)
DENSE_RANGE_HU = (300, np.inf)  # bone and contrast agent
MIN_NOISY_AIR_HU = -1400
MAX_OUTLIER_FRACTION = 0.05
MAX_DENSE_FRACTION = 0.4  # in a crop around the contrast-filled heart
MIN_PEAK_FRACTION = 0.03
MIN_PEAK_TO_VALLEY_RATIO = 3
MAX_DENSE_TO_TISSUE_RATIO = 1.5  # contrast agent in the heart can outweigh soft tissue
MAX_SAMPLED_SLICES = 32


def find_hounsfield_offset(sample: np.ndarray, is_likely_ct: bool) -> int | None:
    """Return the number to subtract from the values in ``sample`` to get HU, or None.

    Args:
        sample: A flat array of finite values.
        is_likely_ct: Whether the header or the format suggests CT. Any other image may be a
            radiograph, so it gets no offset, and needs stronger evidence.
    """
    if not sample.size:
        return None
    values = sample[sample > sample.min()]  # the minimum may be padding
    has_lung = _compute_fraction(values, *LUNG_RANGE_HU) >= MIN_PEAK_FRACTION
    for offset in OFFSETS if is_likely_ct else (0,):
        if not (has_lung and offset > 0) and _has_ct_peaks(values - offset):
            return offset
    # A crop or a masked scan lacks one of the peaks. A signed radiograph exceeds one of the bounds.
    has_air = _compute_fraction(sample, AIR_RANGE_HU[0], AIR_THRESHOLD_HU) > 0
    below_air = _compute_fraction(values, -np.inf, MIN_NOISY_AIR_HU)
    dense = _compute_fraction(values, *DENSE_RANGE_HU)
    max_dense = MAX_DENSE_FRACTION if is_likely_ct else MAX_OUTLIER_FRACTION
    return 0 if has_air and below_air < MAX_OUTLIER_FRACTION and dense < max_dense else None


def infer_units(stack: Stack, is_likely_ct: bool) -> Stack:
    """Return a stack of a format without units, converted to HU if its values are those of CT."""
    if not is_likely_ct:
        pixels = stack.read_slice(0)
        # A range such as −1024 to 1024 comes from scaling or clipping, not from a scanner.
        if abs(float(np.nanmin(pixels)) + float(np.nanmax(pixels))) <= 1:
            return stack
    sample = np.concatenate(
        [
            sample_pixels(stack.read_slice(index))
            for index in select_sample_indices(stack.slice_count, MAX_SAMPLED_SLICES)
        ]
    )
    offset = find_hounsfield_offset(sample, is_likely_ct)
    return stack if offset is None else convert_to_hounsfield(stack, offset)


def convert_to_hounsfield(stack: Stack, offset: int) -> Stack:
    """Return ``stack`` in HU, given that its values exceed those by ``offset``."""
    if not offset:
        return stack._replace(units="hounsfield")
    read_stored_slice = stack.read_slice
    return stack._replace(
        units="hounsfield",
        read_slice=lambda index: np.subtract(read_stored_slice(index), offset, dtype=np.float32),
        read_stored_slice=read_stored_slice,
        inferences=(*stack.inferences, f"were read as Hounsfield units with an offset of {offset}"),
    )


def select_sample_indices(slice_count: int, max_count: int) -> list[int]:
    """Return the middle slices of at most ``max_count`` equal parts of a stack."""
    count = min(slice_count, max_count)
    return [(2 * part + 1) * slice_count // (2 * count) for part in range(count)]


def _has_ct_peaks(hounsfield: np.ndarray) -> bool:
    """Return whether the histogram has a peak of air, a peak of tissue and little else."""
    air, valley, tissue, dense = (
        _compute_fraction(hounsfield, *bounds)
        for bounds in (AIR_RANGE_HU, VALLEY_RANGE_HU, TISSUE_RANGE_HU, DENSE_RANGE_HU)
    )
    return (
        min(air, tissue) >= MIN_PEAK_FRACTION
        and tissue > MIN_PEAK_TO_VALLEY_RATIO * valley
        and dense < MAX_DENSE_TO_TISSUE_RATIO * tissue
    )


def _compute_fraction(values: np.ndarray, low: float, high: float) -> float:
    return np.count_nonzero((low <= values) & (values < high)) / max(values.size, 1)
