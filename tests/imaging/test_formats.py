"""TIFF pages, DICOM orientation, shutters and stacks, the volume formats, and arrays."""

import os
import sys

import cv2
import numpy as np
import pytest
import tifffile
from pixel_files import ITK_SUFFIXES, make_ct_volume, make_radiograph, write_analyze, write_volume
from scan_files import AXIAL_ORIENTATION, apply_lung_window, make_dicom_dataset, write_dicom

from covidjax import InputError, load_dataset, read_image
from covidjax.data.dataset import ScanDataset
from covidjax.data.validation import check_scans, validate_dataset
from covidjax.imaging.decoding import open_stack
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.scan import Scan

VOLUME, _ = make_ct_volume()
RADIOGRAPH = make_radiograph()[:, :100]
RGB = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_tiff_pages_form_one_volume(tmp_path, metadata):
    file = tmp_path / "a.tif"
    tifffile.imwrite(file, np.zeros((8, 9), np.uint8), subfiletype=1, metadata=metadata)
    for index, image in enumerate(VOLUME):
        compression = "zlib" if index % 2 else None
        tifffile.imwrite(file, image, append=True, metadata=metadata, compression=compression)
    tifffile.imwrite(file, np.zeros((16, 16), np.uint8), append=True, metadata=metadata)
    np.testing.assert_allclose(read_image(file), apply_lung_window(VOLUME), atol=1e-6)


def test_tiff_pages_of_different_sizes_are_rejected(tmp_path):
    for image in (RADIOGRAPH, RADIOGRAPH[:90]):
        tifffile.imwrite(tmp_path / "a.tif", image, append=True)
    with pytest.raises(InputError, match="pages differ in size"):
        read_image(tmp_path / "a.tif")


def test_white_is_zero_tiff_is_inverted_within_pixel_range(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 4095 - RADIOGRAPH, photometric="miniswhite")
    actual = read_image(tmp_path / "a.tif", pixel_range=(0, 4095))
    np.testing.assert_allclose(actual, RADIOGRAPH / 4095, atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "orientation"),
    [
        (RADIOGRAPH[::-1, ::-1], ["R", "H"]),
        (RADIOGRAPH[:, ::-1], ["RP", "FA"]),
        (RADIOGRAPH.T, ["F", "L"]),
        (np.rot90(RADIOGRAPH), ["F", "R"]),
        (np.rot90(RADIOGRAPH, -1), ["H", "L"]),
        (RADIOGRAPH, ["A", "F"]),
        (RADIOGRAPH, "R"),
    ],
)
def test_patient_orientation_gives_upright_image(tmp_path, stored, orientation):
    actual = read_image(write_dicom(tmp_path / "a.dcm", stored, PatientOrientation=orientation))
    np.testing.assert_array_equal(actual, read_image(write_dicom(tmp_path / "b.dcm", RADIOGRAPH)))


@pytest.mark.parametrize(
    "shapes", [["RECTANGULAR"], ["CIRCULAR"], ["POLYGONAL"], ["RECTANGULAR", "CIRCULAR"]]
)
def test_shuttered_pixels_are_black_and_excluded_from_normalization(tmp_path, shapes):
    rows, columns = np.indices(RADIOGRAPH.shape) + 1
    openings = {
        "RECTANGULAR": (rows >= 11) & (rows <= 120) & (columns >= 21) & (columns <= 90),
        "CIRCULAR": np.hypot(rows - 60, columns - 50) <= 45,
        "POLYGONAL": (rows >= 11) & (columns >= 1) & (rows + columns <= 101),
    }
    is_open = np.all([openings[shape] for shape in shapes], axis=0)
    file = write_dicom(
        tmp_path / "a.dcm",
        np.where(is_open, RADIOGRAPH, 4095),
        ShutterShape=shapes,
        ShutterUpperHorizontalEdge=11,
        ShutterLowerHorizontalEdge=120,
        ShutterLeftVerticalEdge=21,
        ShutterRightVerticalEdge=90,
        CenterOfCircularShutter=[60, 50],
        RadiusOfCircularShutter=45,
        VerticesOfThePolygonalShutter=[11, 1, 11, 90, 100, 1],
    )
    expected = is_open * (RADIOGRAPH - 600.0) / np.ptp(RADIOGRAPH[is_open])
    np.testing.assert_allclose(read_image(file), expected, atol=1e-6)


def test_shutter_without_opening_is_ignored(tmp_path):
    tags = {"CenterOfCircularShutter": [0, 0], "RadiusOfCircularShutter": 0}
    file = write_dicom(tmp_path / "a.dcm", RADIOGRAPH, ShutterShape="CIRCULAR", **tags)
    assert read_image(file).std() > 0.1


def test_frames_select_one_stack_and_change_content_hash(tmp_path, monkeypatch):
    positions = [make_dicom_dataset(ImagePositionPatient=[0, 0, i // 2]) for i in range(8)]
    file = write_dicom(
        tmp_path / "a.dcm",
        VOLUME,
        Modality="CT",
        ImageOrientationPatient=AXIAL_ORIENTATION,
        PerFrameFunctionalGroupsSequence=[
            make_dicom_dataset(PlanePositionSequence=[position]) for position in positions
        ],
    )
    scans = [Scan(file, frames=(0, 2, 4, 6)), Scan(file, frames=(1, 3, 5, 7))]
    assert scans[1].is_volume
    actual = read_slices(scans[1], Preprocessing()).images
    np.testing.assert_allclose(actual, apply_lung_window(VOLUME[7::-2]), atol=1e-6)
    dataset = load_dataset(tmp_path, labelled=False).subset(np.zeros(2, int))
    monkeypatch.setattr(ScanDataset, "scans", scans)
    assert len(set(check_scans(dataset)[0].content_hashes)) == 2


@pytest.mark.parametrize("suffix", [*ITK_SUFFIXES, "hdr"])
def test_volume_formats_are_reoriented_and_indexed_once(tmp_path, suffix):
    file = write_volume(tmp_path / f"a.{suffix}", VOLUME[::-1, :, ::-1], steps=(-1, 1, 2.5))
    np.testing.assert_allclose(read_image(file), apply_lung_window(VOLUME), atol=1e-6)
    assert open_stack((file,)).get_z_position(2) == 5
    assert load_dataset(tmp_path, labelled=False).files == [file]


@pytest.mark.parametrize("suffix", ["mhd", "hdr"])
def test_data_file_that_begins_like_dicom_is_not_indexed(tmp_path, suffix):
    file = write_volume(tmp_path / f"a.{suffix}", np.full((5, 8, 8), 8, np.int16))
    assert load_dataset(tmp_path, labelled=False).files == [file]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_undecodable_nrrd_path_is_rejected(tmp_path):
    file = write_volume(tmp_path / "a.nrrd", VOLUME).rename(tmp_path / os.fsdecode(b"\xe9.nrrd"))
    with pytest.raises(InputError, match="must be valid UTF-8"):
        read_image(file)


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_upper_case_suffix_is_accepted(tmp_path, suffix):
    file = write_volume(tmp_path / f"a.{suffix}", VOLUME).rename(tmp_path / f"É.{suffix.upper()}")
    np.testing.assert_allclose(read_image(file), apply_lung_window(VOLUME), atol=1e-6)


def test_analyze_pair_is_read_as_las(tmp_path):
    actual = read_image(write_analyze(tmp_path / "a.hdr", VOLUME))
    np.testing.assert_allclose(actual, apply_lung_window(VOLUME), atol=1e-6)


@pytest.mark.parametrize(
    ("unit", "scale"), [("meter", 1e-3), ("micron", 1e3), ("unknown", 1), ("meter", 1)]
)
def test_nifti_spacing_is_converted_to_mm(tmp_path, unit, scale):
    file = write_volume(tmp_path / "a.nii", VOLUME, steps=scale * np.array([1, 1, -10]), unit=unit)
    assert open_stack((file,)).get_z_position(3) == pytest.approx(30)


@pytest.mark.parametrize(
    ("suffix", "data_suffix"), [("nhdr", "raw"), ("mhd", "raw"), ("hdr", "img")]
)
def test_data_file_is_hashed_and_verified(tmp_path, suffix, data_suffix):
    file = write_volume(tmp_path / f"a.{suffix}", VOLUME)
    data_file = tmp_path / f"a.{data_suffix}"
    dataset = load_dataset(tmp_path, labelled=False)
    original_hash = validate_dataset(dataset).content_hashes[0]
    data_file.write_bytes(np.int16(VOLUME + 1).tobytes())
    assert validate_dataset(dataset).content_hashes[0] != original_hash
    os.truncate(data_file, 1000)
    with pytest.raises(InputError, match="cannot be read"):
        validate_dataset(dataset)
    data_file.unlink()
    with pytest.raises(InputError, match=f"its data file a.{data_suffix} is missing"):
        read_image(file)


@pytest.mark.parametrize("suffix", ["nhdr", "mhd"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a.raw", "../a.raw", "outside its directory"),
        ("a.raw", "LIST", "one data file per slice"),
        ("64 64 8", "2000 2000 2000", "the limit is 1,500,000,000"),
    ],
)
def test_invalid_header_is_rejected(tmp_path, suffix, old, new, message):
    file = write_volume(tmp_path / f"scan/a.{suffix}", VOLUME)
    (tmp_path / "a.raw").write_bytes(VOLUME.tobytes())
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_image(file)


@pytest.mark.parametrize(
    ("array", "name"),
    [
        (RGB, "a.png"),
        (np.dstack([RGB, RGB[..., 0]]), "a.png"),
        (np.uint16(RGB) * 200, "a.png"),
        (RGB[..., :1], "a.png"),
        (RADIOGRAPH, "a.png"),
        (np.uint16(VOLUME[0] + 1024), "a.png"),
        (RADIOGRAPH > 1500, "a.tif"),
        (np.float32(RADIOGRAPH / 4095), "a.tif"),
        (VOLUME[0], "a.tif"),
        (VOLUME, "a.tif"),
        (np.asfortranarray(VOLUME + 1024), "a.tif"),
    ],
)
def test_array_equals_equivalent_image_file(tmp_path, array, name):
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, array, photometric="minisblack")
    else:
        has_color = array.ndim == 3 and array.shape[2] > 1
        cv2.imwrite(
            tmp_path / name, array[..., [2, 1, 0, 3][: array.shape[2]]] if has_color else array
        )
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_image(tmp_path / "a.npy"), read_image(tmp_path / name))


@pytest.mark.parametrize("array", [VOLUME[0], np.float64(VOLUME)])
def test_array_in_hounsfield_units_gets_window(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_allclose(read_image(tmp_path / "a.npy"), apply_lung_window(array), atol=1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"a": 1}]), "not a numeric array"),
        (np.zeros(5), r"of shape \(5,\)"),
        (VOLUME.T, "slices last"),
        (np.zeros((10_001, 5, 5), bool), "the limit is 10,000"),
    ],
)
def test_invalid_array_file_is_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.npy")
