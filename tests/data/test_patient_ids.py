"""Patient ids from file names, DICOM headers and manifests."""

import numpy as np
import pytest
from dataset_files import create_empty_files, load_csv_text
from scan_files import RADIOGRAPH, write_dicom

from covidjax import InputError, load_dataset


def test_patient_from_extracts_ids_from_file_names(tmp_path):
    create_empty_files(tmp_path, "a/P07_1.png", "a/P07_2.png", "b/p9_1.png")
    dataset = load_dataset(tmp_path, patient_from=r"(\d+)_")
    assert dataset.rows["patient"].tolist() == ["07", "07", "9"]
    with pytest.raises(InputError, match="matches no name"):
        load_dataset(tmp_path, patient_from="z")


@pytest.mark.parametrize("patient_id", ["", "ANONYMOUS", "12345"])
def test_blank_or_constant_ids_fall_back_to_study_uid(tmp_path, caplog, patient_id):
    for path, study_uid in [("a/1", "1.1"), ("a/2", "1.1"), ("b/3", "1.2")]:
        write_dicom(tmp_path / path, RADIOGRAPH, PatientID=patient_id, StudyInstanceUID=study_uid)
    assert load_dataset(tmp_path).groups.tolist() == [0, 0, 1]
    assert "each study counts as a patient" in caplog.text

    # A manifest's patient ids take precedence over the fallback.
    (tmp_path / "manifest.csv").write_text("path,label,patient\na/1,a,x\na/2,a,y\nb/3,b,y\n")
    assert load_dataset(tmp_path).groups.tolist() == [0, 1, 1]


def test_blank_manifest_id_is_resolved_by_dicom_patient_id(tmp_path):
    for name, patient_id in [("a.dcm", "MRN1"), ("b.dcm", "MRN1"), ("c.dcm", "MRN2")]:
        write_dicom(tmp_path / name, RADIOGRAPH, PatientID=patient_id)
    (tmp_path / "manifest.csv").write_text("path,label,patient\na.dcm,x,7\nb.dcm,x,\nc.dcm,y,\n")
    assert load_dataset(tmp_path).groups.tolist() == [0, 0, 1]


def test_patient_from_does_not_split_known_patients(write_table):
    paths = [f"{index}_scan.png" for index in range(120)]
    file = write_table(path=paths, patient=np.arange(120) // 4)
    dataset = load_dataset(file, patient_from=r"^(\d+)_")
    assert dataset.groups.tolist() == (np.arange(120) // 4).tolist()
    assert dataset.notes[0].startswith("30 patients each combine several ids from")


def test_patient_from_links_known_patients_and_fills_blanks(tmp_path):
    lines = ["p1_a.png,x,A", "P1_b.png,x,B", "other.png,x,B", "p2_a.png,y,", "p2_b.png,y,C"]
    lines += ["unknown1.png,y,", "unknown2.png,y,", "last.png,y,D"]
    create_empty_files(tmp_path, *(line.split(",")[0] for line in lines))
    (tmp_path / "manifest.csv").write_text("\n".join(["path,label,patient", *lines]))
    dataset = load_dataset(tmp_path, patient_from=r"(?i)^(p\d)_")
    assert dataset.groups.tolist() == [0, 0, 0, 1, 1, 2, 3, 4]
    assert dataset.rows["patient"].tolist()[-3:] == ["", "", "D"]
    assert any("matches no patient in 4 of 8 paths" in note for note in dataset.notes)


def test_patient_from_does_not_split_dicom_patients(tmp_path):
    for path, patient_id in [("a/1_x.dcm", "MRN1"), ("a/2_x.dcm", "MRN1"), ("b/3_x.dcm", "MRN2")]:
        write_dicom(tmp_path / path, RADIOGRAPH, PatientID=patient_id)
    assert load_dataset(tmp_path, patient_from=r"(\d)_").groups.tolist() == [0, 0, 1]


def test_patient_from_replaces_subdirectory_names(tmp_path):
    create_empty_files(tmp_path, "a/batch1/1_x.png", "a/batch1/2_x.png", "a/batch2/2_y.png")
    assert load_dataset(tmp_path, patient_from=r"(\d)_").groups.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("ids", "is_reported"),
    [(("001", "1"), True), (("P007", "p7"), True), (("10", "1"), False), (("101", "11"), False)],
)
def test_ids_that_differ_in_leading_zeros_are_reported(tmp_path, ids, is_reported):
    dataset = load_csv_text(tmp_path, "label,patient,f\nx,{},0.5\ny,{},1.5\n".format(*ids))
    assert dataset.groups.tolist() == [0, 1]
    assert any("{!r} and {!r}".format(*ids) in note for note in dataset.notes) == is_reported
