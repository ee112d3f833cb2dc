"""Accuracies in percent, quoted from Wu and Duan (2022)."""

# Datasets are identified by their sorted class sizes. Copies of chestxray8 often lack one X-ray.
DATASETS_BY_CLASS_SIZES = {
    (124, 500, 500): "chestxray8",
    (125, 500, 500): "chestxray8",
    (349, 397): "covid-ct",
    (1230, 1252): "sars-cov-2",
}

# Keyed by (dataset, task), then by classifier.
ACCURACY = {
    ("chestxray8", "2 classes, folds"): {"CCBLS": 99.68},
    ("chestxray8", "3 classes, folds"): {  # Table 3, which is one 80 / 20 split
        "SRC": 70.67, "CRC": 84.00, "CCRC": 81.78, "SVM": 88.44, "BLS": 90.22, "CCBLS": 91.56,
    },
    ("covid-ct", "2 classes, given split"): {  # Table 4
        "SRC": 66.50, "CRC": 72.41, "CCRC": 76.35, "BLS": 83.74, "CCBLS": 84.73,
    },
    ("covid-ct", "2 classes, folds"): {  # Table 5
        "SRC": 70.63, "CRC": 85.00, "CCRC": 87.13, "BLS": 89.26, "CCBLS": 89.68,
    },
    ("sars-cov-2", "2 classes, folds"): {  # Table 6
        "SRC": 71.06, "CRC": 95.17, "CCRC": 95.20, "BLS": 97.94, "CCBLS": 97.94,
    },
}  # fmt: skip

# Tables 7 to 9: CCBLS's sensitivity, precision and F1, for the classes in alphabetical order.
CLASS_METRICS = {
    ("chestxray8", "3 classes, folds"): [
        (100, 100, 100),
        (98.00, 85.22, 91.16),
        (83.00, 97.65, 89.73),
    ],
    ("covid-ct", "2 classes, given split"): [(81.63, 86.02, 83.77), (87.62, 83.64, 85.59)],
    ("covid-ct", "2 classes, folds"): [(91.40, 87.03, 89.11), (88.02, 92.22, 90.03)],
    ("sars-cov-2", "2 classes, folds"): [(97.60, 98.00, 97.80), (97.97, 97.57, 97.77)],
}
