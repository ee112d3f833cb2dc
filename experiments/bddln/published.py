"""Results quoted from Zhang, Chen, Sun and Luo (2021). Accuracies are in percent."""

ANOVA_F = [2155.96, 160.75, 773.36]  # Table 1
ANOVA_P = [0.0, 1.49852e-35, 3.35758e-145]

# Table 2, both cases: rows are true classes and columns are predictions, normal before COVID.
CONFUSION_MATRIX = [[99, 1], [1, 79]]
ACCURACY = 98.8889

# Table 3, by case, for the linear, tanh and sinh members.
MEMBER_ACCURACY = {1: [98.3333, 97.2222, 96.6667], 2: [98.3333, 97.2222, 97.7778]}
MEMBER_ROUNDS = {1: [159, 59, 31], 2: [290, 40, 109]}

NETWORK_ACCURACY = {  # Table 4
    "B-DDLN, case 1": ACCURACY,
    "B-DDLN, case 2": ACCURACY,
    "ResNet": 97.2222,
    "CNN-X": 95.0,
    "ResNet-based multi-channel transfer learning": 93.8889,
    "DarkCovidNet": 97.7778,
    "SPEA-II-based modified AlexNet": 98.3333,
    "Ensemble densely connected network": 97.2222,
    "Ensemble deep transfer learning": 96.1111,
}

# Table 5. Its positive class is normal, and its AUC is computed from hard votes.
CLASSIFIER_METRICS = ["accuracy", "F1", "precision", "specificity", "sensitivity", "kappa", "AUC"]
CLASSIFIER_RESULTS = {
    "B-DDLN, case 1": [98.8889, 0.9900, 0.9900, 0.9875, 0.9900, 0.9775, 0.9888],
    "B-DDLN, case 2": [98.8889, 0.9900, 0.9900, 0.9875, 0.9900, 0.9775, 0.9888],
    "BPNN": [95.5556, 0.9588, 0.9894, 0.9875, 0.9300, 0.9107, 0.9587],
    "Naive Bayes": [92.7778, 0.9353, 0.9307, 0.9125, 0.9400, 0.8536, 0.9012],
    "LDA": [93.3333, 0.9406, 0.9314, 0.9125, 0.9500, 0.8647, 0.9313],
    "QDA": [94.4444, 0.9485, 0.9787, 0.9750, 0.9200, 0.8883, 0.9475],
    "Linear SVM": [96.6667, 0.9697, 0.9796, 0.9750, 0.9600, 0.9327, 0.9675],
    "Gaussian SVM": [95.5556, 0.9600, 0.9600, 0.9500, 0.9600, 0.9100, 0.9550],
    "k-NN": [95.0000, 0.9569, 0.9174, 0.8875, 1.0000, 0.8976, 0.9437],
    "Logistic regression": [90.5556, 0.9171, 0.8952, 0.8625, 0.9400, 0.8075, 0.9012],
    "Decision tree": [93.3333, 0.9394, 0.9490, 0.9375, 0.9300, 0.8653, 0.9337],
    "Bagging tree": [92.7778, 0.9366, 0.9143, 0.8875, 0.9600, 0.8528, 0.9237],
    "Boosting tree": [96.1111, 0.9648, 0.9697, 0.9625, 0.9600, 0.9213, 0.9612],
}
