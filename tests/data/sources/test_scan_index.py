"""Grouping of a directory's DICOM files into scans."""

import pytest
from pydicom.uid import BasicTextSRStorage
from scan_files import CT_VOLUME, RADIOGRAPH, write_dicom, write_series, write_slice

from covidjax import load_dataset
from covidjax.data.loading import load_inputs
from covidjax.data.sources.scan_index import get_skip_errors

CORONAL_ORIENTATION = [1, 0, 0, 0, 0, -1]
LOCALIZER_IMAGE_TYPE = ["ORIGINAL", "PRIMARY", "LOCALIZER"]


def test_index_keeps_only_axial_series_and_frontal_views(tmp_path):
    directory = tmp_path / "COVID/export"
    id_tags = {"PatientID": "MRN42", "StudyInstanceUID": "1.5"}
    write_series(directory / "axial", CT_VOLUME, **id_tags)
    write_series(
        directory / "coronal", CT_VOLUME, ImageOrientationPatient=CORONAL_ORIENTATION, **id_tags
    )
    write_slice(directory / "axial/scout", CT_VOLUME[0], ImageType=LOCALIZER_IMAGE_TYPE, **id_tags)
    write_dicom(
        directory / "pa.dcm",
        RADIOGRAPH,
        ViewPosition="PA",
        SeriesDescription="PA and lateral",
        **id_tags,
    )
    write_dicom(directory / "side.dcm", RADIOGRAPH, ViewPosition="LL", **id_tags)
    write_dicom(
        directory / "report", pixels=None, SOPClassUID=BasicTextSRStorage, Modality="SR", **id_tags
    )
    write_dicom(tmp_path / "normal/other.dcm", RADIOGRAPH, PatientID="MRN43")

    dataset = load_dataset(tmp_path)
    expected_paths = ["COVID/export/axial", "COVID/export/pa.dcm", "normal/other.dcm"]
    assert dataset.rows["path"].tolist() == expected_paths
    assert dataset.rows["modality"].tolist() == ["ct", "xray", "xray"]
    assert dataset.groups.tolist() == [0, 0, 1]
    assert "MRN" not in dataset.rows.to_csv()
    assert dataset.notes[1:] == (
        "Left out 1 file, as a lateral view: COVID/export/side.dcm.",
        "Left out 1 file, as a localizer: COVID/export/axial/scout.",
        "Left out 1 file, as not an image: COVID/export/report.",
        "Left out 5 files, as not axial (convert such a series to NIfTI): "
        "COVID/export/coronal/IM0, COVID/export/coronal/IM1, COVID/export/coronal/IM2, and 2 more.",
    )


@pytest.mark.parametrize(
    ("identities", "expected_groups"),
    [
        ([("7", "A"), ("7", "B"), ("7", "A"), ("8", "A")], [0, 1, 0, 2]),
        ([("7", "A"), ("7", ""), ("8", "A")], [0, 0, 1]),
        ([("ANONYMOUS", "A"), ("ANONYMOUS", "A"), ("ANONYMOUS", "B")], [0, 1, 2]),
    ],
)
def test_patients_are_identified_with_their_issuer(tmp_path, identities, expected_groups):
    for index, (patient_id, issuer) in enumerate(identities):
        tags = {"PatientID": patient_id, "IssuerOfPatientID": issuer}
        write_dicom(tmp_path / f"a/{index}.dcm", RADIOGRAPH, StudyInstanceUID=f"1.{index}", **tags)
    dataset = load_dataset(tmp_path)
    assert dataset.groups.tolist() == expected_groups
    has_note = any(note.startswith("3 DICOM scans have a blank") for note in dataset.notes)
    assert has_note == (identities[0][0] == "ANONYMOUS")


def test_listed_file_keeps_its_row_and_error_among_prediction_inputs(tmp_path):
    lateral = write_dicom(tmp_path / "export/side.dcm", RADIOGRAPH, ViewPosition="LL")
    write_dicom(tmp_path / "export/front.dcm", RADIOGRAPH)
    dataset = load_inputs([load_inputs(lateral.parent), lateral])
    assert [file.name for file in dataset.files] == ["front.dcm", "side.dcm"]
    assert get_skip_errors(dataset) == {1: "it is a lateral view"}
    assert get_skip_errors(dataset.subset([1])) == {0: "it is a lateral view"}
    assert dataset.notes == (f"Left out 1 file, as a lateral view: {lateral.as_posix()}.",)
