"""The segmenter's training data, loss and recipe, for the library's training loop."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from covidjax.backbones import recipes
from covidjax.backbones.initialization import Variables, initialize_variables
from covidjax.core.padding import map_rows
from covidjax.data.sources.phantoms import make_phantom
from covidjax.imaging.resizing import resize_image
from covidjax.segmentation.segmenter import compute_lung_logits
from covidjax.segmentation.unet import IMAGE_SIZE, LungUNet
from covidjax.storage.cache import hash_values
from covidjax.storage.source_hash import hash_source
from covidjax.training import train_step, training_loop
from experiments.segmentation import augmentation, ct_levels, difficult_cases, negatives

SAMPLES_PER_EPOCH = 4000
PHANTOM_COUNT = 100  # of each modality
# How often each source is drawn, relative to an unlisted one. Adult X-rays and CT with COVID-19 are
# scarce in the data, and are what the segmenter is used on.
SOURCE_WEIGHTS = {"kermany": 2.2, "cohen": 1.8, "medseg": 1.2, "synthetic": 0.4}
NEGATIVE_FRACTION = 0.08
# In a phase with simulated cases: how often a whole CT slice is moved to the apex or the base, and
# how often any sample is made difficult.
LEVEL_FRACTION = 0.5
DIFFICULT_FRACTION = 0.3
SIMULATED_VALIDATION_COUNT = 400
BATCH_SIZE = 16


class Phase(NamedTuple):
    """One run of the training loop.

    Attributes:
        epochs: The number of epochs. The one with the lowest validation loss is kept.
        learning_rate: AdamW's peak learning rate.
        has_simulated_cases: Whether training and validation include simulated CT levels, unusual
            views and dense consolidation.
    """

    epochs: int
    learning_rate: float
    has_simulated_cases: bool


PHASES = (Phase(40, 6e-3, False), Phase(24, 3e-3, True))


class Sample(NamedTuple):
    """A float32 image in [0, 1], and its binary float32 mask of the same shape."""

    image: np.ndarray
    mask: np.ndarray
    source: str
    is_ct: bool


def make_phantom_samples(count: int, seed: int) -> list[Sample]:
    """Return ``count`` X-ray phantoms and ``count`` CT phantoms."""
    samples = []
    for modality in ("xray", "ct"):
        for patient in range(count):
            phantom = make_phantom(seed, patient, 0, patient % 2 == 1, modality)
            mask = phantom.lung_mask.astype(np.float32)
            samples.append(Sample(phantom.image, mask, "synthetic", modality == "ct"))
    return samples


def compute_segmentation_loss(logits: Array, masks: Array) -> Array:
    """Return binary cross-entropy plus soft Dice loss, averaged over (batch, size, size) masks."""
    probabilities = jax.nn.sigmoid(logits)
    smoothing = 0.01 * IMAGE_SIZE**2  # gives an empty mask a gradient
    overlap = 2 * (probabilities * masks).sum(axis=(1, 2)) + smoothing
    dice = overlap / ((probabilities + masks).sum(axis=(1, 2)) + smoothing)
    return optax.sigmoid_binary_cross_entropy(logits, masks).mean() + 1 - dice.mean()


def compute_dice(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean masks; 1 if both are empty."""
    total = actual.sum() + expected.sum()
    return float(2 * (actual & expected).sum() / total) if total else 1.0


def _is_whole_slice(sample: Sample) -> bool:
    """Return True for a square CT slice with large lungs and a visible chest wall around them."""
    _, _, lung_width, lung_height = cv2.boundingRect(sample.mask.astype(np.uint8))
    height, width = sample.image.shape
    has_large_lungs = 0.3 * width < lung_width < 0.9 * width and lung_height > 0.2 * height
    return sample.is_ct and height == width and has_large_lungs


class SegmentationTask:
    """Draws augmented batches from ``training``, and validates on a fixed set of images."""

    metric_name = "Dice"

    def __init__(
        self,
        training: Sequence[Sample],
        validation: Sequence[Sample],
        sample_count: int,
        seed: int,
        has_simulated_cases: bool = False,
    ) -> None:
        self._has_simulated_cases = has_simulated_cases
        self.sample_count = sample_count
        self._seed = seed
        self._samples = training
        self._radiographs = [s for s in training if not s.is_ct and s.mask.any()]
        sources = [sample.source for sample in training]
        weights = np.array([SOURCE_WEIGHTS.get(name, 1) / sources.count(name) for name in sources])
        self._probabilities = weights / weights.sum()
        pairs = [[resize_image(array, IMAGE_SIZE) for array in sample[:2]] for sample in validation]
        if has_simulated_cases:
            rng = np.random.default_rng(seed)
            count = min(SIMULATED_VALIDATION_COUNT, sample_count)
            indices = rng.integers(len(validation), size=count)
            pairs += [list(self._augment_sample(rng, validation[index])) for index in indices]
        self._validation_images, self._validation_masks = np.array(pairs, np.float32).swapaxes(0, 1)

    def make_batch_loader(
        self, epoch: int, step_count: int, batch_size: int
    ) -> training_loop.BatchLoader:
        def load_batches(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rng = np.random.default_rng([self._seed, epoch, steps[0]])
            pairs = [self._draw_sample(rng) for _ in range(len(steps) * batch_size)]
            shape = (len(steps), batch_size, 2, IMAGE_SIZE, IMAGE_SIZE)
            batches = np.array(pairs, np.float32).reshape(shape)
            return batches[:, :, 0], batches[:, :, 1]

        return load_batches

    def compute_validation_metrics(self, variables: Variables) -> tuple[float, float]:
        logits = map_rows(compute_lung_logits, variables, self._validation_images, BATCH_SIZE)
        loss = compute_segmentation_loss(jnp.asarray(logits), jnp.asarray(self._validation_masks))
        dice = list(map(compute_dice, logits > 0, self._validation_masks > 0.5))
        return float(loss), float(np.mean(dice))

    def _draw_sample(self, rng: np.random.Generator) -> augmentation.ImageAndMask:
        if rng.random() < NEGATIVE_FRACTION:
            sample = self._radiographs[rng.integers(len(self._radiographs))]
            image = negatives.draw_negative(rng, sample.image, sample.mask)
            return augmentation.augment_sample(rng, image, np.zeros_like(image), is_ct=False)
        sample = self._samples[rng.choice(len(self._samples), p=self._probabilities)]
        return self._augment_sample(rng, sample)

    def _augment_sample(
        self, rng: np.random.Generator, sample: Sample
    ) -> augmentation.ImageAndMask:
        image, mask = sample.image, sample.mask
        if self._has_simulated_cases and _is_whole_slice(sample) and rng.random() < LEVEL_FRACTION:
            image, mask = ct_levels.simulate_level(rng, image, mask)
        if self._has_simulated_cases and rng.random() < DIFFICULT_FRACTION:
            image, mask = difficult_cases.simulate_difficult_case(rng, image, mask, sample.is_ct)
        may_crop = image is sample.image  # a crop would undo a simulated view
        return augmentation.augment_sample(rng, image, mask, sample.is_ct, may_crop)


def train_phase(
    training: Sequence[Sample],
    validation: Sequence[Sample],
    phase: Phase,
    initial_variables: Variables,
    samples_per_epoch: int,
    seed: int,
) -> training_loop.TrainingResult:
    """Train the segmenter, or resume or return an earlier run with the same inputs.

    Args:
        training: The labeled samples. Phantoms and negatives are added.
        validation: The samples that select the best epoch.
        phase: The schedule and the augmentation.
        initial_variables: The result of the previous phase; empty for random ones.
        samples_per_epoch: The number of augmented samples in each epoch.
        seed: The seed of initialization, sampling and augmentation.
    """
    recipe = recipes.Recipe(
        recipes.make_adamw,
        phase.learning_rate,
        recipes.compute_warmup_cosine_decay,
        epochs=phase.epochs,
        batch_size=BATCH_SIZE,
        patience=phase.epochs,
        augment=False,  # images and masks are augmented together, on the host
    )
    code = hash_source(LungUNet.__module__, __package__)
    samples = [*training, *make_phantom_samples(min(PHANTOM_COUNT, len(training)), seed)]
    fields = [field for sample in [*samples, *validation] for field in sample]
    run_inputs = hash_values(
        code, phase, samples_per_epoch, *fields, *jax.tree.leaves(initial_variables)
    )

    def prepare_training() -> training_loop.TrainingSetup:
        network = LungUNet(dtype=train_step.choose_training_dtype())
        return training_loop.TrainingSetup(
            network,
            initialize_variables(network, IMAGE_SIZE, seed, initial_variables),
            SegmentationTask(
                samples, validation, samples_per_epoch, seed, phase.has_simulated_cases
            ),
            frozen_variables={},
            compute_loss=compute_segmentation_loss,
        )

    return training_loop.run_training(run_inputs, recipe, seed, prepare_training)
