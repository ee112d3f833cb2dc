"""Sample pixel arrays, and writers of DICOM and NIfTI files for the tests."""

import nibabel
import numpy as np
import pydicom
from pydicom.uid import (
    ComputedRadiographyImageStorage,
    CTImageStorage,
    ExplicitVRLittleEndian,
    generate_uid,
)

CT_VOLUME = np.random.default_rng(0).integers(-1000, 200, (5, 8, 6))  # Hounsfield units
RADIOGRAPH = np.arange(80, dtype=np.uint16).reshape(8, 10)
AXIAL_ORIENTATION = [1, 0, 0, 0, 1, 0]
IDENTIFYING_TAGS = {"PatientName": "Secret^Name", "PatientBirthDate": "19510203"}


def make_dicom_dataset(**tags):
    dicom = pydicom.Dataset()
    dicom.update(tags)
    return dicom


def write_dicom(path, pixels, photometric="MONOCHROME2", **tags):
    """Write a DICOM file, by default a radiograph, and return ``path``.

    Args:
        path: The output file.
        pixels: The stored values, or None for a file without pixel data.
        photometric: The PhotometricInterpretation.
        **tags: DICOM attributes by keyword, which override the defaults.
    """
    dicom = make_dicom_dataset(
        SOPClassUID=ComputedRadiographyImageStorage, Modality="CR", **IDENTIFYING_TAGS
    )
    dicom.file_meta = pydicom.dataset.FileMetaDataset()
    dicom.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dicom.SOPInstanceUID = generate_uid()
    if pixels is not None:
        dicom.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    dicom.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dicom.save_as(path, enforce_file_format=True)
    return path


def write_slice(path, hounsfield, z_position=0.0, **tags):
    """Write the (height, width) array ``hounsfield`` as an axial CT slice, and return ``path``."""
    default_tags = {
        "ImageOrientationPatient": AXIAL_ORIENTATION,
        "ImagePositionPatient": [0, 0, z_position],
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "SeriesInstanceUID": "1.2.3",
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    return write_dicom(path, np.int16(hounsfield + 1024), **(default_tags | tags))


def write_series(directory, volume, spacing_mm=5.0, **tags):
    """Write ``volume``, ordered from head to feet, as a DICOM series, and return ``directory``.

    File names and instance numbers are shuffled, so only the z positions define the slice order.
    """
    instance_numbers = np.random.default_rng(0).permutation(len(volume))
    for index, instance_number in enumerate(instance_numbers):
        write_slice(
            directory / f"IM{instance_number}",
            volume[index],
            z_position=-spacing_mm * index,
            InstanceNumber=int(instance_number),
            **tags,
        )
    return directory


def write_nifti(path, volume, spacing_mm=5.0, axis_order=(0, 1, 2), flip_mask=(False,) * 3):
    """Write a NIfTI file whose affine matches its permuted and flipped axes, and return ``path``.

    Args:
        path: The output file.
        volume: Axes (superior to inferior, anterior to posterior, right to left).
        spacing_mm: The distance between slices.
        axis_order: The axes of ``volume`` in the order in which they are stored.
        flip_mask: Whether each stored axis is reversed.
    """
    axis_vectors = np.array([[0, 0, -spacing_mm], [0, -1, 0], [-1, 0, 0]])[list(axis_order)]
    signs = np.where(flip_mask, -1, 1)
    affine = np.eye(4)
    affine[:3, :3] = (axis_vectors * signs[:, None]).T
    stored_volume = np.flip(volume.transpose(axis_order), np.flatnonzero(flip_mask))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.int16(stored_volume), affine), path)
    return path


def apply_lung_window(hounsfield):
    """Map the lung window (center -600 HU, width 1500 HU) to [0, 1]."""
    return np.clip((hounsfield + 1350) / 1500, 0, 1)
