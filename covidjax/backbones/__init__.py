"""Backbones: networks that compute feature vectors from images.

A backbone is a Flax Linen module called as ``module(images, train)`` on grayscale images of shape
(batch, height, width) in [0, 1]. For the lung region, it also gets ``masks`` of that shape to pool
within. It returns a dict of activations, whose entry ``features`` is the head's input. A trainable
backbone has a field ``dtype``, its computation dtype, and passes one layer's feature maps through
``perturb`` under the name ``layers.SALIENCY_LAYER``.
"""

import importlib

from covidjax.backbones.backbone import Backbone

# The registry: each of these modules lists its backbones in ``VARIANTS``.
_MODULE_NAMES = (
    "alexnet",
    "bddln",
    "convnext",
    "dinov2",
    "mobilenet",
    "radiomics",
    "resnet",
)

BACKBONES: dict[str, Backbone] = {
    backbone.name: backbone
    for module_name in _MODULE_NAMES
    for backbone in importlib.import_module(f"{__name__}.{module_name}").VARIANTS
}
