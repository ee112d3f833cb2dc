"""Hounsfield units, windows, markers and ``pixel_range``, in one scan and across a set."""

import cv2
import numpy as np
import pydicom
import pytest
import tifffile
from pixel_files import LUNG_GRAY, make_ct_slice, make_ct_volume, make_radiograph, write_volume
from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage
from scan_files import apply_lung_window, make_dicom_dataset, write_dicom, write_slice

from covidjax import InputError, load_dataset, read_image
from covidjax.data import validation

HOUNSFIELD, LUNGS = make_ct_slice()
VOLUME, _ = make_ct_volume()
RADIOGRAPH = make_radiograph()
CT_TAGS = {"Modality": "CT", "SOPClassUID": CTImageStorage}
CAPTURE_TAGS = {"Modality": "CT", "SOPClassUID": SecondaryCaptureImageStorage}


def normalize_min_max(values):
    return (values - np.float64(values.min())) / np.ptp(values)


@pytest.mark.parametrize("offset", [0, 1024, 2048, 32768, -1024])
@pytest.mark.parametrize("padding", [None, -2000, -3024])
def test_volume_offset_is_removed(tmp_path, offset, padding):
    stored = np.int32(VOLUME) + offset
    if padding:
        stored[:, :4] = padding
        stored[:, 0, 0] = padding - 30  # interpolation overshoots
    actual = read_image(write_volume(tmp_path / "a.nii.gz", stored))
    np.testing.assert_allclose(actual[:, 4:], apply_lung_window(VOLUME)[:, 4:], atol=1e-6)
    assert actual[0][LUNGS].mean() == pytest.approx(LUNG_GRAY, abs=0.01)


@pytest.mark.parametrize(
    ("offset", "tags"),
    [
        (1024, CT_TAGS),
        (0, CT_TAGS),
        (1024, CT_TAGS | {"RescaleSlope": 1, "RescaleIntercept": 0}),
        (0, CT_TAGS | {"RescaleSlope": 1, "RescaleIntercept": -1024}),
        (1024, CT_TAGS | {"RescaleSlope": 1, "RescaleIntercept": -1024, "RescaleType": "US"}),
        (1024, CAPTURE_TAGS | {"RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}),
    ],
)
def test_dicom_units_follow_air_and_tissue(tmp_path, offset, tags):
    actual = read_image(write_dicom(tmp_path / "a.dcm", HOUNSFIELD + offset, **tags))
    np.testing.assert_allclose(actual, apply_lung_window(HOUNSFIELD), atol=1e-6)


def test_declared_units_decide_for_slice_without_air(tmp_path):
    tissue = np.arange(64.0).reshape(8, 8)
    actual = read_image(write_slice(tmp_path / "a.dcm", tissue))
    np.testing.assert_allclose(actual, apply_lung_window(tissue), atol=1e-6)


def test_rescale_type_of_another_quantity_gets_no_ct_window(tmp_path):
    actual = read_image(write_slice(tmp_path / "a.dcm", HOUNSFIELD, RescaleType="MGML"))
    np.testing.assert_allclose(actual, normalize_min_max(HOUNSFIELD), atol=1e-6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_secondary_capture_uses_its_window_unless_overridden(tmp_path, photometric):
    stored = np.uint16(HOUNSFIELD + 1350) * 2
    displayed = 3000 - stored if photometric == "MONOCHROME1" else stored
    tags = CAPTURE_TAGS | {"WindowCenter": 1500, "WindowWidth": 3000}
    file = write_dicom(tmp_path / "a.dcm", displayed, photometric, **tags)
    np.testing.assert_allclose(read_image(file), apply_lung_window(HOUNSFIELD), atol=1e-3)
    expected = 1 - displayed / 6000 if photometric == "MONOCHROME1" else displayed / 6000
    np.testing.assert_allclose(read_image(file, pixel_range=(0, 6000)), expected, atol=1e-6)


@pytest.mark.parametrize("pixel_range", [(-1000, 400), (0, 2000)])
def test_pixel_range_overrides_inferred_units(tmp_path, pixel_range):
    low, high = pixel_range
    stored = VOLUME + (0 if low < 0 else 1024)
    actual = read_image(write_volume(tmp_path / "a.nii", stored), pixel_range=pixel_range)
    np.testing.assert_allclose(actual, np.clip((stored - low) / (high - low), 0, 1), atol=1e-6)


def test_nonnegative_pixel_range_leaves_hounsfield_units_to_window(tmp_path):
    for file in (
        write_slice(tmp_path / "a.dcm", VOLUME[0]),
        write_volume(tmp_path / "a.nii", VOLUME),
    ):
        np.testing.assert_array_equal(read_image(file, pixel_range=(0, 255)), read_image(file))


@pytest.mark.parametrize("offset", [0, -1000, -2048])
def test_radiograph_is_not_read_as_hounsfield_units(tmp_path, offset):
    tifffile.imwrite(tmp_path / "a.tif", np.int16(RADIOGRAPH) + offset)
    actual = read_image(tmp_path / "a.tif")
    np.testing.assert_allclose(actual, normalize_min_max(RADIOGRAPH), atol=1e-6)


@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 30000, "WindowWidth": 400},
        {"WindowCenter": 128, "WindowWidth": 256},
        {"WindowCenter": 3180, "WindowWidth": 420},
        {"WindowCenter": 30000, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"},
        {"lut_start": 20000},
    ],
    ids=str,
)
def test_voi_transform_that_misses_pixels_is_ignored(tmp_path, tags):
    if "lut_start" in tags:
        lut = make_dicom_dataset()
        lut.add_new("LUTDescriptor", "US", [256, tags["lut_start"], 16])
        lut.add_new("LUTData", "OW", np.arange(256, dtype="<u2").tobytes())
        tags = {"VOILUTSequence": [lut]}
    pixels = np.pad(RADIOGRAPH, 10)  # collimation, which lies inside an 8-bit window
    actual = read_image(write_dicom(tmp_path / "a.dcm", pixels, **tags))
    np.testing.assert_allclose(actual, normalize_min_max(pixels), atol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "marker"),
    [(RADIOGRAPH, 65535), (RADIOGRAPH, 16383), (RADIOGRAPH + 30000, 0), (RADIOGRAPH // 64, 255)],
)
@pytest.mark.parametrize("photometric", ["", "MONOCHROME1"])
def test_saturated_marker_keeps_contrast(tmp_path, pixels, marker, photometric):
    marked = pixels.copy()
    marked[4:10, 4:8] = marker
    expected = normalize_min_max(pixels)
    if photometric:
        write_dicom(tmp_path / "a.png", marked, photometric)
        expected = 1 - expected
    else:
        cv2.imwrite(tmp_path / "a.png", marked)
    np.testing.assert_allclose(read_image(tmp_path / "a.png")[16:], expected[16:], atol=1e-6)


def test_image_scaled_to_a_symmetric_range_keeps_that_range(tmp_path):
    expected = np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64) ** 20  # dark, like air
    tifffile.imwrite(tmp_path / "a.tif", 2048 * expected - 1024)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), expected, atol=1e-5)


def test_marker_that_does_not_flatten_image_stays_in_range(tmp_path):
    pixels = np.uint8(RADIOGRAPH // 16)
    pixels[4:10, 4:8] = 255
    cv2.imwrite(tmp_path / "a.png", pixels)
    np.testing.assert_allclose(read_image(tmp_path / "a.png"), normalize_min_max(pixels), atol=1e-6)


def test_mixed_scales_are_counted_with_and_without_cache(
    tmp_path, empty_cache, monkeypatch, caplog
):
    directory = tmp_path / "scans"
    write_volume(directory / "a.nii", VOLUME)
    write_volume(directory / "b.nii", VOLUME + 1024)
    cv2.imwrite(directory / "c.png", np.uint8(255 * apply_lung_window(HOUNSFIELD)))
    write_dicom(directory / "d.dcm", RADIOGRAPH)  # another modality
    dataset = load_dataset(directory, labelled=False)
    notes = validation.validate_dataset(dataset).notes
    offset_note, scale_note = notes[len(dataset.notes) :]
    assert offset_note.startswith(
        "1 of 4 scans were read as Hounsfield units with an offset of 1024"
    )
    assert "2 by the CT window" in scale_note
    assert "1 by their own minimum and maximum" in scale_note
    assert scale_note in caplog.text
    monkeypatch.delattr(validation, "verify_scan")
    assert validation.validate_dataset(dataset).notes == notes


def test_volumes_without_units_beside_hounsfield_units_need_pixel_range(tmp_path):
    write_volume(tmp_path / "a.nii", VOLUME)
    write_volume(tmp_path / "b.nii", np.uint8(255 * apply_lung_window(VOLUME)))
    with pytest.raises(InputError, match=r"1 volumes are not \(.*b\.nii\).*`pixel_range`"):
        validation.validate_dataset(load_dataset(tmp_path, labelled=False))
    dataset = load_dataset(tmp_path, labelled=False, pixel_range=(0, 255))
    assert len(validation.validate_dataset(dataset)) == 2


def test_real_ct_without_rescale_tags_reads_identically(real_data_root, tmp_path):
    for name in ("ct-plain.dcm", "CT1_J2KR", "series/1-15.dcm"):
        source = real_data_root / "data/dicom" / name
        dicom = pydicom.dcmread(source)
        del dicom.RescaleSlope, dicom.RescaleIntercept
        dicom.save_as(tmp_path / "a.dcm")
        np.testing.assert_array_equal(read_image(tmp_path / "a.dcm"), read_image(source))
