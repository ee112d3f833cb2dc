"""The DICOM reader: the grayscale pipeline, transfer syntaxes and invalid files."""

import subprocess
import sys

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_files import apply_lung_window, make_dicom_dataset, write_dicom, write_slice

from covidjax import InputError, read_image

RAMP_IMAGE = np.arange(120, dtype=np.uint16).reshape(10, 12) * 30


def normalize_min_max(values):
    return (values - values.min()) / np.ptp(values)


def make_lut_sequence(first_input_value, entries):
    lut = make_dicom_dataset()
    lut.add_new("LUTDescriptor", "US", [len(entries), first_input_value, 16])
    lut.add_new("LUTData", "OW", np.uint16(entries).tobytes())
    return [lut]


@given(
    slope=st.sampled_from([1, 2.5, -1, -0.5]),
    intercept=st.integers(-500, 500),
    width=st.integers(300, 5000),
    photometric=st.sampled_from(["MONOCHROME1", "MONOCHROME2"]),
    lut_shape=st.sampled_from(["", "IDENTITY", "INVERSE"]),
    voi_function=st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
)
def test_reader_rescales_then_windows_then_inverts_once(
    tmp_path_factory, slope, intercept, width, photometric, lut_shape, voi_function
):
    rescaled = RAMP_IMAGE * float(slope) + intercept
    center = round(rescaled.mean())
    tags = {
        "RescaleSlope": slope,
        "RescaleIntercept": intercept,
        "VOILUTFunction": voi_function,
        "WindowCenter": [center, 0],
        "WindowWidth": [width, 9],
        "PresentationLUTShape": lut_shape,
    }
    file = write_dicom(tmp_path_factory.mktemp("voi") / "1.2.840", RAMP_IMAGE, photometric, **tags)
    windowed = {  # DICOM PS3.3, sections C.11.2.1.2 and C.11.2.1.3
        "LINEAR": np.clip((rescaled - (center - 0.5)) / (width - 1) + 0.5, 0, 1),
        "LINEAR_EXACT": np.clip((rescaled - center) / width + 0.5, 0, 1),
        "SIGMOID": 1 / (1 + np.exp(-4 * (rescaled - center) / width)),
    }[voi_function]
    is_inverted = photometric == "MONOCHROME1" or lut_shape == "INVERSE"
    expected = normalize_min_max(-windowed if is_inverted else windowed)
    np.testing.assert_allclose(read_image(file), expected, atol=1e-5)


def test_lookup_tables_match_pydicom(tmp_path):
    lut_tags = {
        "ModalityLUTSequence": make_lut_sequence(100, np.sqrt(np.arange(3000)) * 50),
        "VOILUTSequence": make_lut_sequence(500, np.arange(2000) ** 1.3),
    }
    file = write_dicom(tmp_path / "a.dcm", RAMP_IMAGE, WindowCenter=5, WindowWidth=5, **lut_tags)
    dicom = pydicom.dcmread(file)
    modality_values = pydicom.pixels.apply_modality_lut(RAMP_IMAGE, dicom)
    voi_values = pydicom.pixels.apply_voi_lut(modality_values, dicom)
    expected = normalize_min_max(np.float64(voi_values))
    np.testing.assert_allclose(read_image(file), expected, atol=1e-6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_padding_is_black_and_excluded_from_normalization(tmp_path, photometric):
    padded = np.pad(RAMP_IMAGE, 1, constant_values=60000)
    file = write_dicom(tmp_path / "a.dcm", padded, photometric, PixelPaddingValue=60000)
    sign = -1.0 if photometric == "MONOCHROME1" else 1.0
    expected = np.pad(normalize_min_max(sign * RAMP_IMAGE), 1)
    np.testing.assert_allclose(read_image(file), expected, atol=1e-6)


def test_color_images_convert_to_luma(tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8)
    expected = normalize_min_max(rgb @ [0.299, 0.587, 0.114])
    rgb_file = write_dicom(tmp_path / "a", rgb, "RGB")
    np.testing.assert_allclose(read_image(rgb_file), expected, atol=1e-6)

    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    ybr_file = write_dicom(tmp_path / "b", ybr, "YBR_FULL")
    np.testing.assert_allclose(read_image(ybr_file), expected, atol=0.01)


def test_ct_uses_window_option_instead_of_header_window(tmp_path):
    hounsfield = RAMP_IMAGE - 1500.0
    file = write_slice(tmp_path / "a.dcm", hounsfield, WindowCenter=40, WindowWidth=400)
    np.testing.assert_allclose(read_image(file), apply_lung_window(hounsfield), atol=1e-6)
    expected = np.clip(hounsfield / 1000 + 0.5, 0, 1)
    np.testing.assert_allclose(read_image(file, window="0,1000"), expected, atol=1e-6)

    negative_slope_file = write_slice(
        tmp_path / "b.dcm", -hounsfield, RescaleSlope=-1, RescaleIntercept=1024
    )
    np.testing.assert_array_equal(read_image(negative_slope_file), read_image(file))
    with pytest.raises(InputError, match="CENTER,WIDTH"):
        read_image(file, window="liver")


def test_reader_accepts_file_without_preamble(tmp_path):
    standard_file = write_dicom(tmp_path / "a", RAMP_IMAGE)
    dicom = pydicom.dcmread(standard_file)
    del dicom.file_meta
    dicom.preamble = None
    legacy_file = tmp_path / "b"
    pydicom.dcmwrite(legacy_file, dicom, implicit_vr=True)
    np.testing.assert_array_equal(read_image(legacy_file), read_image(standard_file))


@pytest.mark.parametrize("size_fraction", [0.2, 0.5, 0.95])
def test_truncated_file_error_omits_header_text(tmp_path, size_fraction):
    file = write_dicom(tmp_path / "truncated.dcm", RAMP_IMAGE)
    file.write_bytes(file.read_bytes()[: int(size_fraction * file.stat().st_size)])
    with pytest.raises(
        InputError, match=r"truncated\.dcm: the DICOM file is corrupt or truncated$"
    ):
        read_image(file)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory with setrlimit")
@pytest.mark.slow
def test_oversized_files_are_rejected_within_memory_limit(tmp_path):
    import nibabel

    write_dicom(tmp_path / "wide.dcm", RAMP_IMAGE, Rows=20000, Columns=20000)
    write_dicom(tmp_path / "long.dcm", RAMP_IMAGE, NumberOfFrames=20000)
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "large.nii").write_bytes(header.binaryblock + bytes(4))
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:
            stream.truncate(2**33)  # extends it to a sparse file of 8 GiB
    (tmp_path / "dl.py").write_text("")  # a user's module that makes a plain `import pydicom` fail
    script = (
        "import resource; from covidjax.data import loading, validation\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))\n"
        "print(*validation.check_scans(loading.load_inputs('.'))[1].values(), sep='\\n')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [
        "it has 8,000,000,000 voxels; the limit is 1,500,000,000, so crop or downsample it",
        "it has 20,000 slices; the limit is 10,000, so crop or downsample it",
        "it has 400,000,000 pixels in an image; the limit is 80,000,000, so crop or downsample it",
    ], result.stderr


def test_lossless_transfer_syntaxes_decode_identically(real_data_root):
    directory = real_data_root / "data/dicom"
    expected = apply_lung_window(pydicom.dcmread(directory / "ct-plain.dcm").pixel_array - 1024.0)
    for encoding in ("plain", "rle", "jpeg2000", "jpeg-ls", "jpeg-lossless"):
        actual = read_image(directory / f"ct-{encoding}.dcm")
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_12_bit_jpeg_error_reports_required_plugin(real_data_root):
    with pytest.raises(InputError, match=r"ct-jpeg-12bit\.dcm: .*pylibjpeg-libjpeg"):
        read_image(real_data_root / "data/dicom/ct-jpeg-12bit.dcm")


@pytest.mark.parametrize("name", ["chest-monochrome1.dcm", "chest-monochrome2.dcm"])
def test_real_radiograph_has_spine_brighter_than_lung(real_data_root, name):
    image = read_image(real_data_root / "data/dicom" / name)
    height, width = image.shape
    column_means = image[height // 3 : height // 2].mean(axis=0)
    spine_intensity = column_means[width // 2]
    lung_intensity = column_means[int(0.3 * width)]
    assert spine_intensity > lung_intensity + 0.15


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("CT1_J2KR", (512, 512)),
        ("ct-no-modality.dcm", (512, 512)),
        ("ct-multiframe.dcm", (2, 512, 512)),
        ("series", (15, 512, 512)),
        ("ct-volume.nii.gz", (112, 102, 122)),
    ],
)
def test_real_ct_has_dark_air_and_bright_tissue(real_data_root, name, shape):
    image = read_image(real_data_root / "data/dicom" / name)
    assert image.shape == shape
    air_fraction = ((image > 0.2) & (image < 0.45)).mean()  # −1050 to −675 HU
    tissue_fraction = (image > 0.8).mean()
    assert air_fraction > 0.05
    assert tissue_fraction > 0.03 or "multiframe" in name
