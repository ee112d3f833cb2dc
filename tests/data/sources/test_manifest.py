"""Manifests: CSV dialects, workbooks, column detection and row validation."""

import csv
import io
import unicodedata

import openpyxl
import pandas as pd
import pytest
from dataset_files import (
    MANIFEST_COLUMNS,
    MANIFEST_CSV,
    MANIFEST_ROWS,
    create_empty_files,
    load_csv_text,
)
from hypothesis import given
from hypothesis import strategies as st

from covidjax import InputError, load_dataset
from covidjax.data.dataset import ScanDataset
from covidjax.data.sheets import decoding

FILE_STEMS = st.text("abcé%;,|\"' 07", min_size=1, max_size=6).map(lambda text: f"x{text}x")
LABELS = st.sampled_from(["NA", "None", "a;b"])
PATIENT_IDS = st.sampled_from(["007", "7", "1e3"])


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST_CSV,
        MANIFEST_CSV.replace(",", ";"),
        MANIFEST_CSV.replace(",", "\t"),
        MANIFEST_CSV.replace(",", " , "),
        "\ufeff" + MANIFEST_CSV.replace("\n", "\r\n"),
        "Scans, March\n\n" + MANIFEST_CSV.replace("\n", "\n,,\n"),
        MANIFEST_CSV.replace("path,label,patient", "File Name,FINDING,Patient ID"),
        MANIFEST_CSV.replace("/", "\\"),
        MANIFEST_CSV.replace("\n", ",\n"),
        MANIFEST_CSV.replace("é.png,COVID", "é.png,covid") + "./a/1.png,COVID,007",
    ],
)
def test_csv_variants_load_identical_rows(tmp_path, text):
    assert load_csv_text(tmp_path, text).rows.to_dict("list") == MANIFEST_COLUMNS


@given(
    records=st.lists(
        st.tuples(FILE_STEMS, LABELS, PATIENT_IDS),
        min_size=1,
        max_size=8,
        unique_by=lambda record: record[0],
    ),
    delimiter=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    prefix=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_manifest_round_trips_in_any_dialect(
    tmp_path_factory, records, delimiter, line_ending, prefix, quoting
):
    rows = [[f"{stem}.png", label, patient_id] for stem, label, patient_id in records]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)
    writer.writerows([["FileName", "Finding", "Patient ID"], *rows, [], rows[0]])
    dataset = load_csv_text(tmp_path_factory.mktemp("sheet"), prefix + buffer.getvalue())
    assert dataset.rows.to_numpy().tolist() == rows


def test_workbook_loads_only_with_one_manifest_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the study"])
    sheet = workbook.create_sheet("Scans")
    for row in [["March"], [], ["File", "Class", "Patient"], *MANIFEST_ROWS]:
        sheet.append(row)
    # Two numeric patient ids, which are displayed as "007" and "7".
    sheet["C4"] = 7
    sheet["C4"].number_format = "000"
    sheet["C6"] = 7
    workbook.save(tmp_path / "manifest.xlsx")
    assert load_dataset(tmp_path).rows.to_dict("list") == MANIFEST_COLUMNS

    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "manifest.xlsx")
    with pytest.raises(InputError, match="Scans, Scans Copy each list"):
        load_dataset(tmp_path)


def test_columns_option_maps_column_names(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("scan,label,PCR result,who\na.png,x,yes,1\n")
    rows = load_dataset(file, columns={"label": "pcr result", "patient": "who"}).rows
    assert rows[["path", "label", "patient"]].to_numpy().tolist() == [["a.png", "yes", "1"]]
    with pytest.raises(InputError, match="no column 'CT', only: scan"):
        load_dataset(file, columns={"label": "CT"})


def test_path_and_split_columns_are_detected_by_content(tmp_path):
    text = "scan,label,age,subset\na.png,1,50,train\nb.JPG,1.0,60,Testing\n"
    dataset = load_csv_text(tmp_path, text)
    assert isinstance(dataset, ScanDataset)
    assert len(dataset.classes) == 1
    assert dataset.rows["split"].tolist() == ["train", "test"]


def test_id_column_of_existing_files_is_path_column(tmp_path):
    create_empty_files(tmp_path, "1.png", "2.png")
    dataset = load_csv_text(tmp_path, "id,label,age\n1.png,a,50\n2.png,b,60\n")
    assert isinstance(dataset, ScanDataset)


def test_paths_match_across_unicode_forms(tmp_path):
    create_empty_files(tmp_path, unicodedata.normalize("NFD", "a/2 é.png"))
    assert load_csv_text(tmp_path, MANIFEST_CSV).files[1].exists()


def test_labels_and_patients_match_across_unicode_forms(tmp_path):
    names = [unicodedata.normalize(form, "René") for form in ("NFC", "NFD")]
    columns = {"path": ["a.png", "b.png"], "label": names, "patient": names}
    pd.DataFrame(columns).to_csv(tmp_path / "list.csv", index=False)
    dataset = load_dataset(tmp_path / "list.csv")
    assert len(dataset.classes) == 1
    assert dataset.patient_indices.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header row"),
        (",,\n,,\n", "is empty"),
        ("path,label\n", "no rows"),
        ("path,patient\na.png,1\n", "no 'label' column"),
        (MANIFEST_CSV + ",NA,8\n", "no path in row 5"),
        (MANIFEST_CSV + "a/1.png,NA,007\n", "more than one label in row 2, 5"),
        (MANIFEST_CSV + "c,d.png,NA,8\n", "Row 5 .* more cells"),
        (MANIFEST_CSV + '"c.png,NA,8\n', "quotes"),
        ("path,label,split\na.png,x,holdout\n", "split other than .* row 2"),
        ("path,class,finding\na.png,x,y\n", "could each be the label"),
    ],
)
def test_invalid_manifest_error_reports_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_csv_text(tmp_path, text)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("path,label,set\n1.png,a,train\n2.png,b,\n3.png,a,test\n", "split other than .* row 3"),
        ("path,label\nx/1.png,a\n{directory}/x/1.png,b\n", "more than one label in row 2, 3"),
        ("path,label\nx,a\nx/1.png,b\n", "more than one label in row 2, 3"),
    ],
)
def test_load_rejects_blank_split_or_conflicting_labels(tmp_path, template, message):
    create_empty_files(tmp_path, "x/1.png", "x/2.png")
    with pytest.raises(InputError, match=message):
        load_csv_text(tmp_path, template.format(directory=tmp_path))


def test_load_rejects_row_count_over_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="more rows than the limit"):
        load_csv_text(tmp_path, MANIFEST_CSV)
