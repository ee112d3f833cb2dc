"""Synthetic chests, and writers of the volume formats that have a geometry."""

import nibabel
import numpy as np
import SimpleITK

LUNG_GRAY = (-820 + 1350) / 1500  # -820 HU in the default window
ITK_SUFFIXES = ["nrrd", "nhdr", "mha", "mhd"]


def make_radiograph(size=128):
    """Return an asymmetric 12-bit chest with dark lungs."""
    y, x = np.mgrid[:size, :size] / size
    pixels = 1200 + 1800 * y
    for center in (0.3, 0.7):
        pixels[((x - center) / 0.15) ** 2 + ((y - 0.42) / 0.3) ** 2 < 1] = 600
    pixels[((x - 0.58) / 0.14) ** 2 + ((y - 0.6) / 0.14) ** 2 < 1] = 2800
    return pixels.astype(np.uint16)


def make_ct_slice(size=64):
    """Return a slice in Hounsfield units, and its lung mask."""
    y, x = np.mgrid[:size, :size] / size
    pixels = np.where(((x - 0.5) / 0.45) ** 2 + ((y - 0.5) / 0.35) ** 2 < 1, 40, -1000)
    lungs = ((abs(x - 0.5) - 0.2) / 0.13) ** 2 + ((y - 0.5) / 0.22) ** 2 < 1
    return np.where(lungs, -820, pixels).astype(np.int16), lungs


def make_ct_volume(slice_count=8):
    """Return a noisy volume in Hounsfield units, and a lung mask that has no symmetry."""
    pixels, lungs = make_ct_slice()
    noise = np.random.default_rng(0).integers(-20, 21, (slice_count, *pixels.shape))
    mask = np.stack([lungs] * slice_count)
    mask[:2, :30, :32] = False
    return np.int16(pixels + noise), mask


def write_volume(path, volume, origin=(0, 0, 0), steps=(1, 1, -10), unit="mm"):
    """Write (slices, rows, columns) voxels in the format of the suffix, and return ``path``.

    ``origin`` and the signed ``steps`` per column, row and slice are in LPS coordinates.
    """
    volume = np.uint8(volume) if volume.dtype == bool else volume
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix[1:].lower() in ITK_SUFFIXES:
        image = SimpleITK.GetImageFromArray(volume)
        image.SetOrigin(np.float64(origin).tolist())
        image.SetSpacing(np.abs(np.float64(steps)).tolist())
        image.SetDirection(np.diag(np.sign(np.float64(steps))).ravel().tolist())
        SimpleITK.WriteImage(image, path)
        return path
    affine = np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(
        np.diag(np.float64(steps)), origin
    )
    image = nibabel.Nifti1Image(volume.T, affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)
    return path


def write_analyze(path, volume):
    """Write an Analyze 7.5 pair, whose axes point to the left, the front and the head."""
    nibabel.AnalyzeImage(volume[::-1, ::-1].T, np.diag([-1, 1, 10, 1])).to_filename(path)
    return path
