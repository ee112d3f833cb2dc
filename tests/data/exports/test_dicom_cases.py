"""Which of an export's DICOM files are cases, and how CT slices form volumes."""

import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid
from scan_files import (
    AXIAL_ORIENTATION,
    CT_VOLUME,
    RADIOGRAPH,
    make_dicom_dataset,
    write_dicom,
    write_slice,
)

from covidjax import InputError, load_dataset
from covidjax.data.loading import load_inputs
from covidjax.data.sources.scan_index import get_skip_errors
from covidjax.data.validation import check_scans

STUDY_TAGS = {"PatientID": "P1", "StudyInstanceUID": "1.5"}


def write_slices(directory, z_positions, series_uid="1.1", prefix=None, **tags):
    """Write one slice per position, and return the files. Without a UID, each gets a new one."""
    return [
        write_slice(
            directory / f"{prefix or series_uid}-{index:03}.dcm",
            CT_VOLUME[0],
            float(z_position),
            SeriesInstanceUID=series_uid or uid.generate_uid(),
            InstanceNumber=index + 1,
            **(STUDY_TAGS | tags),
        )
        for index, z_position in enumerate(z_positions)
    ]


def write_enhanced_file(path, frames):
    """Write a frame for each (stack id, z position, orientation)."""
    frame_groups = [
        make_dicom_dataset(
            FrameContentSequence=[make_dicom_dataset(StackID=stack_id)],
            PlanePositionSequence=[make_dicom_dataset(ImagePositionPatient=[0, 0, z_position])],
            PlaneOrientationSequence=[make_dicom_dataset(ImageOrientationPatient=orientation)],
        )
        for stack_id, z_position, orientation in frames
    ]
    pixels = np.int16([CT_VOLUME[0]] * len(frames))
    tags = {"SOPClassUID": uid.EnhancedCTImageStorage, "Modality": "CT"}
    return write_dicom(path, pixels, PerFrameFunctionalGroupsSequence=frame_groups, **tags)


def count_slices(directory):
    return [len(scan.files) for scan in load_inputs(directory).scans]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"PatientOrientation": ["A", "F"]}, "a lateral view"),
        ({"SeriesDescription": "CHEST_LAT"}, "a lateral view"),
        ({"ProtocolName": "Thorax seitlich"}, "a lateral view"),
        ({"ViewCodeSequence": [make_dicom_dataset(CodeMeaning="left lateral")]}, "a lateral view"),
        ({"ViewPosition": "RLO"}, "an oblique view"),
        ({"ViewPosition": "PA", "BodyPartExamined": "HAND"}, "another body part"),
        ({"BodyPartExamined": "TSPINE"}, "another body part"),
        ({"StudyDescription": "XR Thoracic spine"}, "another body part"),
        ({"SeriesDescription": "AP abdomen", "BodyPartExamined": "CHEST"}, "another body part"),
        ({"SeriesDescription": "Exam Protocol"}, "a page of scanner settings"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "the raw version"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "the raw version"),
        ({"SeriesDescription": "PA bone suppression"}, "a reprocessed copy"),
        (
            {"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "OT"},
            "a secondary capture",
        ),
        ({"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG"}, "not an image"),
    ],
    ids=str,
)
def test_only_finished_frontal_chest_radiograph_is_a_case(tmp_path, tags, reason):
    frontal = write_dicom(tmp_path / "frontal.dcm", RADIOGRAPH, ViewPosition="PA", **STUDY_TAGS)
    write_dicom(tmp_path / "other.dcm", RADIOGRAPH, **STUDY_TAGS, **tags)
    dataset = load_dataset(tmp_path, labelled=False)
    assert dataset.files == [frontal]
    assert reason in dataset.notes[0]


@pytest.mark.parametrize(
    "tags",
    [
        {"BodyPartExamined": "PORT CHEST", "StudyDescription": "Chest and hand"},
        {"BodyPartExamined": "CHESTABDOMEN"},
        {"BodyPartExamined": "2 TRAX"},
        {"SeriesDescription": "Bilateral, flat"},
        {"SeriesDescription": "PA and LAT", "PatientOrientation": ["L", "F"]},
        {"ViewPosition": "AP", "ProtocolName": "Chest lateral"},
        {"ViewPosition": "LLD"},
        {"Modality": "XR"},
        {"PresentationIntentType": "FOR PROCESSING", "StudyInstanceUID": "1.6"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "StudyInstanceUID": "1.6"},
    ],
    ids=str,
)
def test_second_frontal_radiograph_is_a_case(tmp_path, tags):
    write_dicom(tmp_path / "frontal.dcm", RADIOGRAPH, **STUDY_TAGS)
    write_dicom(tmp_path / "other.dcm", RADIOGRAPH, **(STUDY_TAGS | tags))
    assert len(load_inputs(tmp_path)) == 2


@pytest.mark.parametrize(
    ("z_positions", "tags", "reason"),
    [
        ([-60] * 12, {}, "12 files, as bolus tracking"),
        ([-60, -65] * 6, {}, "12 files, as bolus tracking"),
        ([-60], {"SeriesDescription": "PreMonitoring"}, "bolus tracking"),
        ([-60], {}, "a single slice"),
        ([0, -5, -10], {"SeriesDescription": "Lung_MIP 10mm"}, "intensity projection"),
        ([0], {"ImageType": ["DERIVED", "SECONDARY", "VRT"]}, "a rendering"),
        ([0, -5, -10], {"BodyPartExamined": "HEAD"}, "another body part"),
    ],
)
def test_auxiliary_ct_series_is_not_a_case(tmp_path, z_positions, tags, reason):
    volume = write_slices(tmp_path, range(0, -50, -5), SeriesDescription="AIDR 3D, head first")
    write_slices(tmp_path, z_positions, "1.2", **tags)
    dataset = load_inputs(tmp_path)
    assert [list(scan.files) for scan in dataset.scans] == [volume]
    assert reason in dataset.notes[0]


def test_export_without_cases_reports_reasons(tmp_path):
    write_slices(tmp_path, [-60] * 4)
    with pytest.raises(InputError, match="4 files, as bolus tracking"):
        load_inputs(tmp_path)


def write_random_series(directory, name, rng):
    """Write a series with random defects, and return the z positions of its expected volumes."""
    spacing_mm = rng.choice([0.625, 1.0, 2.5, 5.0])
    slice_count = rng.integers(12, 18)
    z_positions = list(round(rng.uniform(-300, 300), 1) - spacing_mm * np.arange(slice_count))
    boundary, overlap = rng.integers(4, 7), rng.integers(0, 4)
    acquisitions = [
        [z_positions],
        [z_positions[: boundary + overlap], z_positions[boundary:]],
        [z_positions, [z_positions[0], z_positions[-1]]],
        [z_positions, z_positions],
    ][layout := rng.integers(4)]
    series_uid = f"1.{name}" if rng.random() < 0.6 else None
    has_acquisition_numbers = rng.random() < 0.5
    files = []
    for number, positions in enumerate(acquisitions):
        tags = {"AcquisitionNumber": number} if has_acquisition_numbers else {}
        tags["SeriesDescription"] = f"Series {name}"
        files += write_slices(
            directory, rng.permutation(positions), series_uid, f"{name}-{number}", **tags
        )
    for file in rng.choice(files, rng.integers(3), replace=False):
        files.append(shutil.copy(file, f"{file}.copy"))
    for file in files:  # names carry no information
        shutil.move(file, directory / rng.bytes(6).hex())
    return [np.round(z_positions, 3).tolist()] * (2 if layout == 3 else 1)


@pytest.mark.parametrize("seed", range(12))
def test_grouping_recovers_random_series_from_one_directory(tmp_path, seed):
    rng = np.random.default_rng(seed)
    expected = [volume for name in range(3) for volume in write_random_series(tmp_path, name, rng)]
    dataset = load_inputs(tmp_path)
    actual = [
        [round(pydicom.dcmread(file).ImagePositionPatient[2], 3) for file in scan.files]
        for scan in dataset.scans
    ]
    assert sorted(actual) == sorted(expected)
    assert not get_skip_errors(dataset)
    used_files = {file for scan in dataset.scans for file in scan.files}
    assert len(used_files) == sum(map(len, expected))
    unused_count = len(list(tmp_path.iterdir())) - len(used_files)
    assert not unused_count or dataset.notes[0].startswith(f"Left out {unused_count} file")


def test_slices_with_distinct_uids_form_a_volume_only_if_evenly_spaced(tmp_path):
    for index in range(5):
        tags = {"StudyInstanceUID": f"2.{index}"}
        write_slices(tmp_path / "even", [-5 * index], f"1.{index}", **tags)
        write_slices(tmp_path / "uneven", [-(3**index)], f"1.{index}", **tags)
    assert count_slices(tmp_path / "even") == [5]
    assert count_slices(tmp_path / "uneven") == [1] * 5


def test_series_is_joined_across_sibling_directories_but_not_across_classes(tmp_path):
    write_slices(tmp_path / "a", [0, -5, -10])
    write_slices(tmp_path / "b", [-15, -20])
    assert count_slices(tmp_path) == [5]
    assert [len(scan.files) for scan in load_dataset(tmp_path).scans] == [3, 2]


def test_stacks_of_enhanced_file_are_separate_volumes(tmp_path):
    coronal_orientation = [1, 0, 0, 0, 0, -1]
    frames = [("3", 0, coronal_orientation), ("4", 0, AXIAL_ORIENTATION)]
    for index in range(3):
        frames += [("1", -5 * index, AXIAL_ORIENTATION), ("2", -15 - index, AXIAL_ORIENTATION)]
    file = write_enhanced_file(tmp_path / "stacks.dcm", frames)
    for source in (file, tmp_path):
        dataset = load_inputs(source)
        assert [scan.frames for scan in dataset.scans] == [(2, 4, 6), (3, 5, 7)]
        assert "Left out 1 frame, as not axial" in dataset.notes[1]
    single_stack = write_enhanced_file(tmp_path / "one.dcm", frames[2::2])
    assert [scan.frames for scan in load_inputs(single_stack).scans] == [()]


@pytest.mark.parametrize(
    ("z_positions", "error"),
    [
        ([0, -5, -15, -20, -25], ""),
        ([0, -16, -32, -48], ""),
        ([0, -1, -2, -3, -8, -13], ""),
        ([0, -5, -10, -40, -45], "the series has a gap of 30 mm"),
        ([0, -200], "the series has a gap of 200 mm"),
    ],
)
def test_only_large_gap_is_an_error(tmp_path, z_positions, error):
    write_slices(tmp_path, z_positions)
    dataset = load_inputs(tmp_path)
    assert len(dataset) == 1
    assert get_skip_errors(dataset).get(0, "").partition(" among")[0] == error


@pytest.mark.parametrize("readable_count", [1, 2, 5])
@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_series_with_empty_files_is_one_unreadable_scan(tmp_path, readable_count, suffix):
    for index, file in enumerate(write_slices(tmp_path, range(0, -30, -5))):
        if index >= readable_count:
            file.write_bytes(b"")
        file.rename(tmp_path / f"IM{index}{suffix}")
    dataset = load_inputs(tmp_path)
    assert len(dataset) == 1
    assert get_skip_errors(dataset)[0].startswith(f"{6 - readable_count} of 6 files")
    assert list(check_scans(dataset)[1]) == [0]


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_file_truncated_anywhere_in_header_fails_only_that_series(tmp_path):
    truncated_file = write_slices(tmp_path, [0, -5, -10], "1.11")[-1]
    write_slices(tmp_path, [0, -5, -10], "1.22")
    content = truncated_file.read_bytes()
    for size in range(0, len(content) - 2 * CT_VOLUME[0].size, 67):
        truncated_file.write_bytes(content[:size])
        dataset = load_inputs(tmp_path)
        assert (len(dataset), list(check_scans(dataset)[1])) == (2, [0]), size


def test_real_files_are_cases_except_for_brain_scan(real_data_root):
    directory = real_data_root / "data/dicom"
    dataset = load_inputs(directory)
    expected = {path.name for path in directory.iterdir() if path.suffix != ".txt"}
    assert {file.name for file in dataset.files} == expected - {"ct-multiframe.dcm"}
    assert not get_skip_errors(dataset)


def test_series_tagged_as_abdominal_is_a_case_unless_study_has_chest_series(tmp_path):
    tags = {"StudyDescription": "CT CHEST ABDOMEN PELVIS", "BodyPartExamined": "ABDOMEN"}
    write_slices(tmp_path, range(0, 20, 5), "1.1", SeriesDescription="Body 5.0 CE", **tags)
    write_slices(tmp_path, range(0, 25, 5), "1.2", SeriesDescription="Liver delayed", **tags)
    assert count_slices(tmp_path) == [4]
    assert any("tagged as abdominal" in note for note in load_inputs(tmp_path).notes)
    write_slices(tmp_path, range(0, 30, 5), "1.3", SeriesDescription="ThorAbd 5.0 B30f", **tags)
    assert count_slices(tmp_path) == [6]
