"""Encodings, compression, separators, and sheets without a header."""

import bz2
import gzip
import lzma
import zipfile

import pandas as pd
import pytest
from dataset_files import create_empty_files, load_csv_text

from covidjax import InputError, load_dataset
from covidjax.data.sheets import decoding
from covidjax.data.sources.manifest import read_sheet

FILE_NAMES = [f"scan{index:02}.png" for index in range(12)]
LABELS = ["COVID", "normal"] * 6


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1252", "neumonía"), ("utf-16", "neumonía"), ("utf-8-sig", "é"), ("utf-8", "肺炎")],
)
@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zip"])
def test_encodings_and_compression_preserve_labels(tmp_path, encoding, label, suffix):
    labels = ["COVID", label] * 6
    path = tmp_path / f"a.csv{suffix}"
    content = pd.DataFrame({"path": FILE_NAMES, "label": labels}).to_csv(index=False)
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", content.encode(encoding))
    else:
        compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, "": bytes}
        path.write_bytes(compress[suffix](content.encode(encoding)))
    assert load_dataset(path).rows["label"].tolist() == labels


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"path,label\n" + b"a.png,x\n" * 200))
    with pytest.raises(InputError, match="more bytes than the limit"):
        load_dataset(tmp_path / "a.csv.gz")


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_corrupt_archive_is_an_input_error(tmp_path, suffix):
    (tmp_path / f"a.csv{suffix}").write_text("path,label\na.png,x\n")
    with pytest.raises(InputError, match="Cannot read"):
        load_dataset(tmp_path / f"a.csv{suffix}")


@pytest.mark.parametrize("separator", [" ", "   ", "\t", ",", ";"])
@pytest.mark.parametrize("header", [[], ["who", "picture", "result", "hospital"]])
@pytest.mark.parametrize("extension", ["", ".png"])
def test_column_numbers_select_columns(tmp_path, separator, header, extension):
    create_empty_files(tmp_path / "train", *FILE_NAMES)
    rows = [[str(i), f"scan{i:02}{extension}", LABELS[i], "site1"] for i in range(12)]
    (tmp_path / "train.txt").write_text("\n".join(map(separator.join, [header, *rows])))
    data = load_dataset(tmp_path / "train.txt", columns={"patient": "1", "path": 2, "label": "3"})
    assert data.rows["label"].tolist() == LABELS
    assert data.files == [tmp_path / "train" / name for name in FILE_NAMES]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b.png No Finding\nc.png COVID\n", [["a b.png", "No Finding"], ["c.png", "COVID"]]),
        ("a.png Edema|Mass\nb.png Mass|ILD\n", [["a.png", "Edema|Mass"], ["b.png", "Mass|ILD"]]),
        ("a.png 1\nb.png 1 x\n", [["a.png", "1", ""], ["b.png", "1", "x"]]),
        ("Covid (1).png\nCovid (2).png\n", [["Covid (1).png"], ["Covid (2).png"]]),
        ("a.png,image\nb.png,class\n", [["a.png", "image"], ["b.png", "class"]]),
    ],
)  # fmt: skip
def test_headerless_lists_keep_every_cell(tmp_path, text, expected):
    (tmp_path / "a.txt").write_text(text)
    assert read_sheet(tmp_path / "a.txt").to_numpy().tolist() == expected


def test_headerless_label_is_inferred_only_among_two_columns(tmp_path):
    assert load_csv_text(tmp_path, "a.png 0\nb.png 1\n").classes == ["0", "1"]
    with pytest.raises(InputError, match=r"`columns=.* 1 \('7'\), path \('a.png'\), 3 \('x'\)"):
        load_csv_text(tmp_path, "7 a.png x\n8 b.png y\n")


def test_decimal_commas_reach_the_feature_parser_intact(tmp_path, monkeypatch):
    def assert_intact(_, sheet, __):
        assert sheet["a"].tolist() == ["1,234", "2,500"]
        assert sheet.attrs["delimiter"] == ";"
        raise InputError("checked")

    monkeypatch.setattr("covidjax.data.sources.feature_table.parse_feature_sheet", assert_intact)
    with pytest.raises(InputError, match="checked"):
        load_csv_text(tmp_path, "a;b;label\n1,234;1,000;x\n2,500;3,000;y\n3,734;4,000;Total\n")
