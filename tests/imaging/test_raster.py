"""The reader of PNG, JPEG, BMP and TIFF files."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from covidjax import InputError, read_image
from covidjax.imaging.scan import Scan
from covidjax.imaging.verification import verify_scan

SMOOTH_NOISE = cv2.resize(np.random.default_rng(0).random((6, 8)), (80, 60))
FLOAT_IMAGE = cv2.normalize(SMOOTH_NOISE, None, alpha=0, beta=1, norm_type=cv2.NORM_MINMAX)
IMAGE_8_BIT = np.round(255 * FLOAT_IMAGE).astype(np.uint8)
IMAGE_12_BIT = np.round(4095 * FLOAT_IMAGE).astype(np.uint16)
TIFF_MODES = ("L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I", "F")


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [("png", mode) for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16")]
    + [("bmp", mode) for mode in ("L", "RGB")]
    + [("jpg", mode) for mode in ("L", "RGB", "CMYK")]
    + [("tif", mode) for mode in TIFF_MODES],
)
def test_all_pixel_modes_decode_to_same_image(tmp_path, suffix, mode):
    file = tmp_path / f"é 1%.{suffix}"
    Image.fromarray(IMAGE_8_BIT).convert(mode).save(file)
    verify_scan(Scan(file))
    image = read_image(file)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, FLOAT_IMAGE, atol=0.03 if suffix == "jpg" else 0.005)


@pytest.mark.parametrize(
    ("pixels", "tiff_options"),
    [
        (np.dstack([IMAGE_12_BIT] * 3), {}),
        (np.stack([IMAGE_12_BIT] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (4095 - IMAGE_12_BIT, {"photometric": "miniswhite"}),
        (IMAGE_12_BIT.astype(np.int16) - 1000, {"byteorder": ">"}),
        (IMAGE_12_BIT.astype(np.uint32) + 4_000_000_000, {"compression": "lzw"}),
        (1e-9 * FLOAT_IMAGE, {"bigtiff": True}),
    ],
)
def test_tiff_preserves_high_bit_depth(tmp_path, pixels, tiff_options):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **tiff_options)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), FLOAT_IMAGE, atol=2e-4)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_png_preserves_12_bit_depth(tmp_path, channel_count):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([IMAGE_12_BIT] * channel_count))
    np.testing.assert_allclose(read_image(tmp_path / "a.png"), FLOAT_IMAGE, atol=3e-4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_binary_image_round_trips(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    binary_image = IMAGE_8_BIT > 128
    Image.fromarray(binary_image).save(file)
    np.testing.assert_array_equal(read_image(file), binary_image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_png_and_tiff_apply_same_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name in ("a.png", "a.tif"):
        Image.fromarray(IMAGE_8_BIT).save(tmp_path / name, exif=exif)
    image = read_image(tmp_path / "a.png")
    is_transposed = orientation >= 5
    assert image.shape == ((80, 60) if is_transposed else (60, 80))
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), image)


def test_multi_page_tiff_decodes_to_volume(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([IMAGE_12_BIT] * 5))
    assert read_image(tmp_path / "a.tif").shape == (5, 60, 80)


def test_pixel_range_sets_fixed_intensity_scale(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.int16([[-2000, -1000], [-300, 50]]))
    image = read_image(tmp_path / "a.tif", pixel_range="-1000,400")
    np.testing.assert_allclose(image, [[0, 0], [0.5, 0.75]])


@given(
    seed=st.integers(0, 999), bit_depth=st.integers(8, 16), suffix=st.sampled_from(["png", "tif"])
)
def test_normalization_is_invariant_to_bit_depth_and_offset(
    tmp_path_factory, seed, bit_depth, suffix
):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 30, size=2)
    pixels = rng.integers(128, size=shape)
    pixels.flat[:2] = 0, 127  # fixes the minimum and the maximum
    offset = rng.integers(128)
    file = tmp_path_factory.mktemp("depth") / f"a.{suffix}"
    Image.fromarray(np.uint16((pixels + offset) << (bit_depth - 8))).save(file)
    np.testing.assert_allclose(read_image(file), pixels / 127, atol=1e-6)


def test_constant_image_normalizes_to_zero(tmp_path):
    tifffile.imwrite(tmp_path / "constant.tif", np.full((8, 8), 9, np.uint8))
    assert not read_image(tmp_path / "constant.tif").any()


def test_reader_rejects_nan_pixels(tmp_path):
    tifffile.imwrite(tmp_path / "nan.tif", np.where(IMAGE_8_BIT > 200, np.nan, FLOAT_IMAGE))
    with pytest.raises(InputError, match="NaN"):
        read_image(tmp_path / "nan.tif")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.7])
def test_truncated_file_error_reports_file_name(tmp_path, suffix, size_fraction):
    file = tmp_path / f"truncated.{suffix}"
    Image.fromarray(IMAGE_8_BIT).save(file)
    file.write_bytes(file.read_bytes()[: int(size_fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=f"truncated.{suffix}: "):
        read_image(file)
    with pytest.raises(InputError, match=f"truncated.{suffix}: "):
        verify_scan(Scan(file))


def test_reader_rejects_oversized_header_dimensions(tmp_path):
    file = tmp_path / "a.png"
    Image.fromarray(IMAGE_8_BIT).save(file)
    content = file.read_bytes()
    # Replace the width and height in the IHDR chunk, whose type, data and CRC are bytes 12 to 32.
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    file.write_bytes(content[:12] + header + checksum + content[33:])
    with pytest.raises(InputError, match="the limit is 80,000,000"):
        read_image(file)


def test_real_images_match_pillow(real_data_root):
    files = sorted((real_data_root / "data/full-size").glob("*/*"))
    assert len(files) == 18
    for file in files:
        gray = np.asarray(Image.open(file).convert("L"), float)
        expected = (gray - gray.min()) / np.ptp(gray)
        assert np.abs(read_image(file) - expected).mean() < 0.005
