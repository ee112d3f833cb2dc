"""SRC, CRC and CCRC. :class:`covidjax.heads.representation.Config` documents the parameters."""

from dataclasses import KW_ONLY

from covidjax.estimators.base import ClassWeight, HeadClassifier, declare_parameters
from covidjax.heads import representation

DEFAULT_CONFIG = representation.Config()


@declare_parameters
class _RepresentationClassifier(HeadClassifier):
    lambda1: float = DEFAULT_CONFIG.lambda1
    _: KW_ONLY
    standardize: bool = DEFAULT_CONFIG.standardize
    class_weight: ClassWeight = None


class SRCClassifier(_RepresentationClassifier):
    """Sparse representation. It stores the training samples and solves a lasso per test sample."""

    _head_name = "src"


class CRCClassifier(_RepresentationClassifier):
    """Collaborative representation."""

    _head_name = "crc"


@declare_parameters
class CCRCClassifier(_RepresentationClassifier):
    """Collaborative–competitive representation."""

    _head_name = "ccrc"

    lambda2: float = DEFAULT_CONFIG.lambda2
