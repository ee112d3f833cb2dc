"""An expert's short scripts for covidjax's jobs, run as subprocesses. None imports JAX.

Each imports only what it needs, as a separate script would.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

CORE_COUNT = os.cpu_count()
IMAGE_SIZE = 224
HIDDEN_NODE_COUNT = 1000


def open_session(onnx_file: str) -> Any:
    """Return a single-threaded session, so that each core can run an image of its own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx_file, options)


def cross_validate_images(manifest: str, *onnx_files: str) -> None:
    """Print the accuracy of an SVC on the networks' features, in five folds by patient.

    A network takes ``images``, a batch of one that is resized, or else an ``image`` of any size.
    """
    import cv2
    import pandas as pd
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    rows = pd.read_csv(manifest)
    sessions = list(map(open_session, onnx_files))

    def extract_features(path: str) -> np.ndarray:
        image = np.asarray(cv2.imread(path, cv2.IMREAD_GRAYSCALE), np.float32) / 255
        if sessions[0].get_inputs()[0].name == "image":
            return sessions[0].run(["features"], {"image": image})[0]
        batch = cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)[None]
        return np.hstack([session.run(None, {"images": batch})[0] for session in sessions])

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        features = np.vstack(list(pool.map(extract_features, rows["path"])))
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    classifier = make_pipeline(StandardScaler(), SVC())
    print(
        cross_val_score(
            classifier, features, rows["label"], groups=rows["patient"], cv=folds
        ).mean()
    )


def predict_series(directory: str, onnx_file: str, *slice_numbers: str) -> None:
    """Print the mean probabilities of a DICOM series' slices, which count from 1 at the head."""
    import pydicom

    session = open_session(onnx_file)
    series = [pydicom.dcmread(file, defer_size=1024) for file in Path(directory).iterdir()]
    series.sort(key=lambda dataset: -dataset.ImagePositionPatient[2])

    def predict_slice(number: str) -> np.ndarray:
        dataset = series[int(number) - 1]
        hounsfield = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)
        image = np.clip((hounsfield + 1350) / 1500, 0, 1).astype(np.float32)  # the lung window
        return session.run(["probabilities"], {"image": image})[0]

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        print(np.mean(list(pool.map(predict_slice, slice_numbers)), axis=0))


def cross_validate_table(npz_file: str, library: str) -> None:
    """Print the five-fold accuracy of an extreme learning machine from ``library``."""
    from sklearn.model_selection import cross_val_score

    with np.load(npz_file) as table:
        features, labels = table["features"], table["labels"]
    if library == "covidjax":
        from covidjax.estimators import ELMClassifier

        classifier = ELMClassifier(n_hidden=HIDDEN_NODE_COUNT, random_state=0)
    else:
        from scipy.special import expit
        from sklearn.linear_model import RidgeClassifierCV
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer, StandardScaler

        shape = features.shape[1], HIDDEN_NODE_COUNT
        weights = np.random.default_rng(0).normal(size=shape) / np.sqrt(shape[0])
        nodes = FunctionTransformer(lambda inputs: expit(inputs @ weights))
        ridge = RidgeClassifierCV(np.logspace(-2, 4, 13))
        classifier = make_pipeline(StandardScaler(), nodes, ridge)
    print(cross_val_score(classifier, features, labels).mean())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
