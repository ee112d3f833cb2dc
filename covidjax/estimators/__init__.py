"""The heads as scikit-learn estimators, and the backbones as a transformer."""

from covidjax.estimators.broad import CCRAE, BLSClassifier, CCBLSClassifier, ELMAEBLSClassifier
from covidjax.estimators.dln import BaggedDLNClassifier, DLNClassifier
from covidjax.estimators.image_features import ImageFeatureExtractor
from covidjax.estimators.kernel import KernelRidgeClassifier
from covidjax.estimators.representation import CCRCClassifier, CRCClassifier, SRCClassifier
from covidjax.estimators.single_layer import (
    ELMClassifier,
    RidgeHeadClassifier,
    RVFLClassifier,
    SNNClassifier,
)

__all__ = [
    "CCRAE",
    "BLSClassifier",
    "BaggedDLNClassifier",
    "CCBLSClassifier",
    "CCRCClassifier",
    "CRCClassifier",
    "DLNClassifier",
    "ELMAEBLSClassifier",
    "ELMClassifier",
    "ImageFeatureExtractor",
    "KernelRidgeClassifier",
    "RVFLClassifier",
    "RidgeHeadClassifier",
    "SNNClassifier",
    "SRCClassifier",
]
