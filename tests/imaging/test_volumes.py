"""CT volumes and masks, from decoding and slice selection to training and prediction."""

import dataclasses

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_files import (
    AXIAL_ORIENTATION,
    CT_VOLUME,
    RADIOGRAPH,
    apply_lung_window,
    make_dicom_dataset,
    write_dicom,
    write_nifti,
    write_series,
)

import covidjax
from covidjax import InputError, load_dataset, read_image
from covidjax.data.validation import validate_dataset
from covidjax.heads.closed_form import Family
from covidjax.imaging.preprocessing import Preprocessing, read_slices
from covidjax.imaging.preprocessing_steps import SubsampleSlices
from covidjax.imaging.scan import Scan
from covidjax.inference.calibration import Calibration


@pytest.fixture(scope="module")
def volume_directory(tmp_path_factory):
    """Twelve DICOM series of 2 to 13 slices, whose noise level depends on the class."""
    directory = tmp_path_factory.mktemp("volumes")
    rng = np.random.default_rng(0)
    for index in range(12):
        label = "COVID" if index % 2 else "normal"
        noise_std = 200 if label == "COVID" else 40
        volume = rng.normal(-700, noise_std, size=(index + 2, 24, 24))
        id_tags = {"PatientID": f"MRN{index}", "StudyInstanceUID": f"1.{index}"}
        write_series(directory / label / f"{index:02}", volume, **id_tags)
    return directory


@pytest.fixture(scope="module")
def volume_model(volume_directory):
    dataset = load_dataset(volume_directory, window="-700,900")
    return covidjax.train(dataset, features="bddln-mini", head="ridge", epochs=1, region="image")


def write_multi_frame_dicom(path, volume, orientation):
    """Write five slices as shuffled frames, each with a different RescaleIntercept."""
    slice_indices = [3, 0, 4, 1, 2]
    frame_groups = []
    for index in slice_indices:
        position = make_dicom_dataset(ImagePositionPatient=[0, 0, -5 * index])
        rescale = make_dicom_dataset(RescaleSlope=1, RescaleIntercept=-index)
        frame_groups.append(
            make_dicom_dataset(
                PlanePositionSequence=[position], PixelValueTransformationSequence=[rescale]
            )
        )
    plane = make_dicom_dataset(ImageOrientationPatient=orientation)
    return write_dicom(
        path,
        np.int16([volume[index] + index for index in slice_indices]),
        Modality="CT",
        PerFrameFunctionalGroupsSequence=frame_groups,
        SharedFunctionalGroupsSequence=[make_dicom_dataset(PlaneOrientationSequence=[plane])],
    )


@given(axis_order=st.permutations(range(3)), flip_mask=st.tuples(*[st.booleans()] * 3))
def test_nifti_decoding_is_invariant_to_axis_order(tmp_path_factory, axis_order, flip_mask):
    file = tmp_path_factory.mktemp("nifti") / "a.nii.gz"
    for volume in (CT_VOLUME, CT_VOLUME[:1]):
        write_nifti(file, volume, axis_order=axis_order, flip_mask=flip_mask)
        np.testing.assert_allclose(read_image(file), apply_lung_window(volume).squeeze(), atol=1e-6)


@pytest.mark.parametrize(
    ("stored_volume", "orientation"),
    [
        (CT_VOLUME, AXIAL_ORIENTATION),
        (CT_VOLUME[:, ::-1, ::-1], [-1, 0, 0, 0, -1, 0]),  # prone
        (CT_VOLUME.swapaxes(1, 2)[:, ::-1], [0, 1, 0, -1, 0, 0]),  # lateral decubitus
    ],
)
def test_series_and_multi_frame_file_decode_identically(tmp_path, stored_volume, orientation):
    series = write_series(tmp_path / "series", stored_volume, ImageOrientationPatient=orientation)
    (series / "IM0 copy").write_bytes((series / "IM0").read_bytes())  # a duplicate slice
    np.testing.assert_allclose(read_image(series), apply_lung_window(CT_VOLUME), atol=1e-6)

    file = write_multi_frame_dicom(tmp_path / "frames.dcm", stored_volume, orientation)
    np.testing.assert_array_equal(read_image(file), read_image(series))


@pytest.mark.parametrize(
    "aerated_slices", [slice(30, 55), slice(30, 38), slice(47, 55), slice(0, 0)]
)
def test_slice_selection_keeps_consolidated_lung(tmp_path, aerated_slices):
    volume = np.full((100, 32, 32), -1000)  # 1 m long, with the lungs in slices 30 to 54
    volume[:, 4:28, 4:28] = 40  # soft tissue
    volume[aerated_slices, 9:23, 7:25] = -850
    volume[70, 12:14, 12:14] = -1000  # bowel gas
    scan = Scan(write_nifti(tmp_path / "a.nii", volume, spacing_mm=10))
    preprocessing = Preprocessing().drop_step(SubsampleSlices)
    selected_indices = set(read_slices(scan, preprocessing).slice_indices)
    assert selected_indices >= set(range(30, 55))
    has_aerated_lung = aerated_slices.stop > 0
    assert len(selected_indices) <= (60 if has_aerated_lung else 100)


def test_corrupt_slice_raises_unless_skip_unreadable(tmp_path):
    for path in ("a/1", "a/2", "b/3"):
        write_series(tmp_path / path, CT_VOLUME)
    corrupt_file = tmp_path / "a/2/IM3"
    corrupt_file.write_bytes(corrupt_file.read_bytes()[:-20])
    message = r"(?s)in IM3, the DICOM file is corrupt.*`skip_unreadable=True`"
    with pytest.raises(InputError, match=message):
        covidjax.train(tmp_path, "blcov")

    dataset = validate_dataset(load_dataset(tmp_path, skip_unreadable=True))
    assert dataset.rows["path"].tolist() == ["a/1", "b/3"]
    assert dataset.notes[-1:] == ("1 of 3 scans could not be read, and were left out.",)


@pytest.mark.slow
def test_each_volume_has_unit_weight_and_one_prediction(volume_directory, monkeypatch):
    fit_rows = Family.fit_rows
    group_weights_per_fit = []

    def record_weights_and_fit(family, key, rows, config):
        group_weights_per_fit.append(np.bincount(rows.groups, rows.weights))
        return fit_rows(family, key, rows, config)

    monkeypatch.setattr(Family, "fit_rows", record_weights_and_fit)
    result = covidjax.evaluate(
        volume_directory, features="bddln-mini", head="ridge", epochs=1, folds=2, region="image"
    )
    np.testing.assert_allclose(np.concatenate(group_weights_per_fit).round(4).max(), 1)
    np.testing.assert_allclose(group_weights_per_fit[0], np.ones(6), rtol=1e-5)
    assert len(result.predictions) == 12


def test_saved_model_keeps_window_and_pools_slices(
    volume_model, volume_directory, tmp_path, empty_cache
):
    volume_model.save(tmp_path / "model")
    model = covidjax.load_model(tmp_path / "model")
    covid_directory = volume_directory / "COVID"
    scan_predictions = model.predict(covid_directory, per="scan")
    slice_predictions = model.predict(covid_directory, per="slice")
    assert slice_predictions["slice"].tolist()[:4] == [1, 2, 3, 1]

    # A scan's probabilities are calibrated after its slices' odds are pooled.
    uncalibrated_model = dataclasses.replace(model, calibration=Calibration.create_identity(2))
    slice_scores = uncalibrated_model.predict(covid_directory, per="slice")
    sharpness = model.card["slice_pooling"]["sharpness"]
    powers = (slice_scores["p_COVID"] / slice_scores["p_normal"]) ** sharpness
    odds = powers.groupby(slice_scores["path"]).mean().to_numpy() ** (1 / sharpness)
    expected = model.calibration(np.column_stack([odds, np.ones_like(odds)]))
    np.testing.assert_allclose(scan_predictions["p_COVID"], expected[:, 0], atol=1e-5)

    heatmap = model.heatmap(covid_directory / "01")
    windowed_slices = read_image(covid_directory / "01", window=(-700, 900))
    assert any(np.array_equal(heatmap.image, image) for image in windowed_slices)

    # Neither the model nor the cache contains a patient's name, birth date or id.
    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(identifier in content for identifier in (b"Secret", b"19510203", b"MRN1"))


def test_study_prediction_uses_most_confident_modality(volume_model, volume_directory, tmp_path):
    inputs = [
        volume_directory / "COVID/01",  # the CT scan of study 1.1
        write_dicom(tmp_path / "film.dcm", RADIOGRAPH, PatientID="MRN1", StudyInstanceUID="1.1"),
        write_dicom(tmp_path / "later.dcm", RADIOGRAPH, PatientID="MRN1", StudyInstanceUID="1.99"),
        write_dicom(tmp_path / "side.dcm", RADIOGRAPH, ViewPosition="LL", StudyInstanceUID="1.1"),
    ]
    scan_probabilities = volume_model.predict(inputs, per="scan")["p_COVID"]
    study_predictions = volume_model.predict(inputs, per="study")
    most_confident_index = (scan_probabilities[:2] - 0.5).abs().idxmax()
    expected = scan_probabilities[[most_confident_index, 2]].tolist()
    assert study_predictions["p_COVID"][:2].tolist() == expected
    assert study_predictions["error"].tolist() == ["", "", "it is a lateral view"]


def test_study_prediction_requires_patient_column(volume_model, tmp_path):
    (tmp_path / "list.csv").write_text("path,Study ID\na.png,1\nb.png,1\n")
    with pytest.raises(InputError, match="give each study its 'patient'"):
        volume_model.predict(tmp_path / "list.csv", per="study")


def test_prediction_ignores_pixels_outside_mask(phantoms, tmp_path):
    dataset = load_dataset(phantoms)
    original_file = dataset.files[0]
    mask = np.zeros((32, 32), np.uint8)
    mask[8:24, 4:28] = 1
    cv2.imwrite(tmp_path / "mask.png", mask)
    modified_image = cv2.imread(original_file, cv2.IMREAD_GRAYSCALE)
    modified_image[:10] = 255  # outside the mask
    cv2.imwrite(tmp_path / "modified.png", modified_image)
    training_rows = dataset.rows.assign(path=dataset.files, mask="mask.png")
    training_rows.to_csv(tmp_path / "train.csv", index=False)
    prediction_rows = pd.DataFrame({"path": [original_file, "modified.png"], "mask": "mask.png"})
    prediction_rows.to_csv(tmp_path / "predict.csv", index=False)

    model = covidjax.train(tmp_path / "train.csv", features="bddln-mini", epochs=1, region="image")
    assert model.predict(tmp_path / "predict.csv")["p_COVID"].nunique() == 1
    with pytest.raises(InputError, match="trained on masked scans"):
        model.predict(original_file)


@pytest.mark.parametrize(("slice_count", "spacing_mm"), [(700, 0.5), (160, 3), (1800, 1)])
def test_sampled_slices_are_less_than_10_mm_apart(tmp_path, slice_count, spacing_mm):
    scan = Scan(write_nifti(tmp_path / "a.nii", np.ones((slice_count, 8, 8)), spacing_mm))
    indices = read_slices(scan, Preprocessing()).slice_indices
    assert indices[[0, -1]].tolist() == [0, slice_count - 1]
    assert 4 < np.diff(indices).mean() * spacing_mm <= np.diff(indices).max() * spacing_mm <= 6
