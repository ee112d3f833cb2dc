"""Label maps, row filters, labels in several columns, and rows that are not samples."""

import dataclasses
import shlex

import numpy as np
import pandas as pd
import pytest
import typer
from dataset_files import create_empty_files, load_csv_text

import covidjax
from covidjax import InputError, load_dataset
from covidjax.cli import commands, options, runner
from covidjax.data.labels import check_known_labels
from covidjax.data.loading import load_inputs
from covidjax.data.read_options import ReadOptions
from covidjax.data.validation import validate_dataset
from covidjax.training.provenance import build_provenance

IDS = [f"scan{index:02}" for index in range(12)]
FILE_NAMES = [f"{name}.png" for name in IDS]
LABELS = ["COVID", "normal"] * 6
IS_COVID = np.array(LABELS) == "COVID"


@pytest.fixture
def write_sheet(tmp_path):
    create_empty_files(tmp_path, *FILE_NAMES)

    def write_columns(columns):
        pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv"

    return write_columns


def load_labels(source, **read_options):
    return load_dataset(source, **read_options).rows["label"].tolist()


def test_blank_labels_and_laterals_are_counted_in_one_summary(write_sheet, caplog, monkeypatch):
    monkeypatch.setattr("covidjax.data.loading.logger.handlers", [caplog.handler])
    monkeypatch.setattr("covidjax.data.loading.logger.propagate", False)
    views = ["Frontal"] * 8 + ["AP lateral decubitus", "", "Lateral", "LL"]
    path = write_sheet({"Path": FILE_NAMES, "label": ["", "", *LABELS[2:]], "View": views})
    assert load_labels(load_dataset(path)) == LABELS[2:10]
    [message] = caplog.messages
    assert "2 of 12 rows as lateral views: row 12, 13." in message
    assert "2 of 10 rows as unlabeled: row 2, 3." in message
    assert load_labels(path, where={"view": "L*"}) == LABELS[10:]
    assert load_labels(path, label_map={"*": "a", "": "b"}) == ["b"] * 2 + ["a"] * 8


@pytest.mark.parametrize("pattern", ["*Pneumonia*", "pneumonia"])
def test_label_map_and_row_filter(write_sheet, pattern):
    findings = ["Edema|Pneumonia", "No Finding", "Mass"] * 4
    sites = ["A"] * 9 + ["B"] * 3
    path = write_sheet({"Image Index": FILE_NAMES, "Finding Labels": findings, "site": sites})
    label_map = {pattern: "pneumonia", "No Finding": "normal", "*": None}
    actual = load_labels(path, label_map=label_map, where={"site": ["A"]})
    assert actual == ["pneumonia", "normal"] * 3
    assert len(load_inputs(path, options=ReadOptions(where={"Finding Labels": ("Mass",)}))) == 4


@pytest.mark.parametrize(
    ("read_options", "message"),
    [
        ({"where": {"site": "A"}}, "only path, label"),
        ({"where": {"label": "flu"}}, "leaves no rows.*'COVID', 'normal'"),
        ({"label_map": {"*": None}}, "No row has a class"),
        ({"label_map": ["a=b"]}, "must be a dictionary"),
        ({"image_directory": "missing"}, "must be an existing directory"),
    ],
)
def test_invalid_option_error_reports_cause(write_sheet, read_options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_sheet({"path": FILE_NAMES, "label": LABELS}), **read_options)


def test_options_apply_to_class_directories(tmp_path):
    names = [
        f"{split}/{label}/{split}{label}.png" for split in ("train", "test") for label in "abc"
    ]
    create_empty_files(tmp_path, *names)
    data = load_dataset(tmp_path, label_map={"a": "B", "c": None}, where={"split": "Training"})
    assert data.rows["path"].tolist() == names[:2]
    assert data.classes == ["B"]


def test_code_of_merged_labels_is_not_a_feature(tmp_path):
    codes = np.arange(30) % 3
    values = np.random.default_rng(0).normal(size=30).round(3)
    table = pd.DataFrame({"label": np.array(list("abc"))[codes], "y": codes, "f": values})
    table.to_csv(tmp_path / "a.csv", index=False)
    data = load_dataset(tmp_path / "a.csv", label_map={"c": "b"})
    assert data.feature_names == ("f",)
    assert data.rows["label"].tolist() == list("abb") * 10


@pytest.mark.parametrize("dtype", [int, float, bool])
def test_one_hot_columns_are_labels_and_other_flags_are_not(write_sheet, dtype):
    indicators = {"COVID": IS_COVID.astype(dtype), "normal": (~IS_COVID).astype(dtype)}
    path = write_sheet({"id": IDS, "portable": [1] * 5 + [0] * 7, **indicators})
    assert load_labels(path) == LABELS


def test_one_hot_metadata_is_not_a_label(write_sheet):
    columns = {"path": FILE_NAMES, "PCR": LABELS, "male": IS_COVID * 1, "female": ~IS_COVID * 1}
    with pytest.raises(InputError, match="no 'label' column"):
        load_dataset(write_sheet(columns))


def test_uncertain_finding_drops_only_rows_whose_class_depends_on_it(write_sheet):
    path = write_sheet({"id": IDS[:4], "Edema": [1, 1, -1, 1], "Pneumonia": [0, -1, 1, 1]})
    data = load_dataset(path, label_map={"Pneumonia": "yes", "*": "no"})
    assert data.rows["label"].tolist() == ["no", "yes", "yes"]
    assert FILE_NAMES[1] not in data.rows["path"].tolist()


def test_order_of_findings_does_not_matter(write_sheet):
    data = load_dataset(write_sheet({"path": FILE_NAMES, "label": ["a|b", "b|a", "a"] * 4}))
    assert len(data.classes) == 2
    assert "8 of 12 rows have several findings" in data.notes[0]


def test_hundreds_of_singleton_classes_are_rejected(tmp_path):
    lines = "".join(f"{index}.png,report {index}\n" for index in range(200))
    with pytest.raises(InputError, match=r"200 of 200 classes have only one sample.*`label_map"):
        load_csv_text(tmp_path, "path,label\n" + lines)


@pytest.mark.parametrize(
    "footer", ["Total,6,6", ",6,6", "TOTAL (n=12),,", "Sum:,6,6\nMean,0.5,0.5"]
)
def test_total_rows_are_left_out_of_a_one_hot_sheet(write_sheet, footer):
    path = write_sheet({"id": IDS, "COVID": IS_COVID * 1, "normal": ~IS_COVID * 1})
    path.write_text(path.read_text() + footer)
    assert load_labels(path) == LABELS


def test_total_caption_may_be_in_an_unnamed_column(tmp_path):
    text = ",f,label\n0,0.5,a\n1,1.5,b\nTotal,2.0,ab\n"
    assert load_csv_text(tmp_path, text).classes == ["a", "b"]


def test_missing_value_markers_and_repeated_headers_are_not_classes(tmp_path):
    data = load_csv_text(tmp_path, "f,label\n0.5,a\n0.1,#N/A\nf,label\n0.2,NaN\n1.5,b\n")
    assert (data.classes, data.features.ravel().tolist()) == (["a", "b"], [0.5, 1.5])
    assert "1 of 5 rows as repeated headers: row 4" in data.notes[0]


def test_total_is_a_class_only_if_it_repeats(tmp_path):
    text = "f,label\n0.5,partial\n1.5,partial\n0.25,Total\n"
    assert load_csv_text(tmp_path, text).classes == ["partial"]
    assert load_csv_text(tmp_path, text + "0.75,Total\n").classes == ["Total", "partial"]


@pytest.mark.parametrize(
    ("labels", "classes", "label_map", "expected"),
    [
        (
            ["Covid-19", "No_findings", "Mass"],
            ["COVID", "normal"],
            {},
            ["No_findings=normal", "Covid-19=COVID", "Mass="],
        ),
        (["COVID", "Mass"], ["COVID", "non-COVID"], {}, ["Mass=non-COVID"]),
        (["0", "1"], ["COVID", "normal"], {}, ["0=CLASS", "1=CLASS"]),
        (["a", "No Finding"], ["a", "normal"], {"1": "a"}, ["1=a", "No Finding=normal"]),
    ],
)
def test_unknown_labels_error_has_flags_to_type(labels, classes, label_map, expected):
    with pytest.raises(InputError) as caught:
        check_known_labels(labels, classes, label_map)
    flags = runner.convert_parameters_to_flags(str(caught.value)).partition(" as in ")[2]
    arguments = shlex.split(flags.removesuffix("."))
    assert set(arguments[::2]) == {"--label-map"}
    assert arguments[1::2] == expected


def test_reported_command_reproduces_the_read_options(write_table, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    expected = ReadOptions(
        label_map={"No Finding": "normal", "*": ""},
        where={"site": ("A, B", "C"), "view": ("",)},
        image_directory=tmp_path / "images",
    )
    data = dataclasses.replace(load_dataset(write_table()), read_options=expected)
    command = build_provenance("evaluate", validate_dataset(data), 0, {})["command"]
    assert str(tmp_path) not in command

    monkeypatch.chdir(tmp_path)
    parser = typer.main.get_command(commands.app).commands["evaluate"]
    values = parser.make_context("evaluate", shlex.split(command)[2:]).params
    names = ("label_map", "where", "image_directory")
    assert options.parse_read_options(**{name: values[name] for name in names}) == expected


def test_saved_model_is_tested_after_the_suggested_label_map(write_table):
    model = covidjax.train(write_table(), head="ridge")
    renamed = load_dataset(write_table(), label_map={"normal": "No Finding"})
    renamed = dataclasses.replace(renamed, read_options=ReadOptions())
    with pytest.raises(InputError, match=r"`label_map=\{'No Finding': 'normal'\}`"):
        covidjax.evaluate(renamed, model=model)
    data = load_dataset(renamed, label_map={"No Finding": "normal"})
    metrics = covidjax.evaluate(data, model=model).metrics
    assert "'--label-map=No Finding=normal'" in metrics["command"]
    assert any("became normal" in warning for warning in metrics["warnings"])
