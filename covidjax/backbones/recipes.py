"""Training recipes for backbones: optimizers, learning rate schedules and hyperparameters."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from jax.typing import ArrayLike

if TYPE_CHECKING:
    from optax import GradientTransformation, ScalarOrSchedule


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The hyperparameters for training a backbone.

    Attributes:
        optimizer: Builds the Optax optimizer from a learning rate or a learning rate schedule.
        learning_rate: The peak learning rate.
        schedule: Maps ``(step, steps_per_epoch, epochs)`` to a multiplier of ``learning_rate``.
        epochs: The maximum number of epochs; 0 leaves the weights unchanged.
        batch_size: The number of images per training step.
        patience: The number of epochs without improvement in ``monitor`` before early stopping.
        augment: Whether images are randomly augmented in each epoch.
        hidden_width: The width of a linear layer before the output layer; 0 for none.
        monitor: The validation metric: "loss", or "accuracy" with ties broken by the lower loss.
    """

    optimizer: Callable[["ScalarOrSchedule"], "GradientTransformation"]
    learning_rate: float
    schedule: Callable[[ArrayLike, ArrayLike, ArrayLike], ArrayLike]
    epochs: int
    batch_size: int = 32
    patience: int = 10
    augment: bool = True
    hidden_width: int = 0
    monitor: str = "loss"


# These functions import Optax lazily, because inference does not need it.


def make_adamw(learning_rate: "ScalarOrSchedule") -> "GradientTransformation":
    import optax

    return optax.adamw(learning_rate)


def make_keras_nesterov(learning_rate: "ScalarOrSchedule") -> "GradientTransformation":
    """Return SGD with Nesterov momentum 0.9, as Keras implements it."""
    import optax

    # Keras applies the learning rate before the momentum, and optax.sgd after it.
    return optax.chain(optax.scale_by_learning_rate(learning_rate), optax.trace(0.9, nesterov=True))


def make_matlab_sgdm(learning_rate: "ScalarOrSchedule") -> "GradientTransformation":
    """Return SGD with momentum 0.9 and L2 regularization 1e-4, as MATLAB implements it."""
    import optax

    scale = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.add_decayed_weights(1e-4), scale, optax.trace(0.9))


def get_constant_multiplier(
    step: ArrayLike, steps_per_epoch: ArrayLike, epochs: ArrayLike
) -> ArrayLike:
    return 1.0


def compute_inverse_time_decay(
    step: ArrayLike, steps_per_epoch: ArrayLike, epochs: ArrayLike
) -> ArrayLike:
    return 1 / (1 + 0.01 * step)


def compute_step_decay(step: ArrayLike, steps_per_epoch: ArrayLike, epochs: ArrayLike) -> ArrayLike:
    """Return a step decay multiplier, which is divided by 10 every 10 epochs."""
    import optax

    schedule = optax.exponential_decay(1.0, transition_steps=10, decay_rate=0.1, staircase=True)
    return schedule(step / steps_per_epoch)


def compute_warmup_cosine_decay(
    step: ArrayLike, steps_per_epoch: ArrayLike, epochs: ArrayLike
) -> ArrayLike:
    """Return a multiplier with linear warmup over 10 % of the steps, then cosine decay."""
    import optax

    # Progress is in percent, so that runs of any length use the same compiled program.
    progress_percent = 100 * (step + 0.5) / (steps_per_epoch * epochs)
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, warmup_steps=10, decay_steps=100)
    return schedule(progress_percent)


FROM_SCRATCH = Recipe(make_adamw, 3e-3, compute_warmup_cosine_decay, epochs=15)
FINE_TUNING = Recipe(make_adamw, 1e-3, compute_warmup_cosine_decay, epochs=0, patience=5)
TRANSFORMER_FINE_TUNING = dataclasses.replace(FINE_TUNING, learning_rate=1e-5, batch_size=16)
BDDLN_PAPER = Recipe(
    make_keras_nesterov, 1.0, compute_inverse_time_decay, epochs=35, patience=35, augment=False
)
DCNET_PAPER = Recipe(
    make_matlab_sgdm,
    1e-4,
    get_constant_multiplier,
    epochs=20,
    batch_size=20,
    patience=20,
    augment=False,
)
DCNET_FROM_SCRATCH = Recipe(
    make_adamw,
    1e-4,
    compute_warmup_cosine_decay,
    epochs=60,
    batch_size=20,
    patience=60,
    monitor="accuracy",
)
MDABN = Recipe(
    make_adamw,
    3e-4,
    compute_warmup_cosine_decay,
    epochs=15,
    batch_size=10,
    patience=15,
    monitor="accuracy",
)
MDABN_PAPER = Recipe(
    make_matlab_sgdm,
    1e-3,
    compute_step_decay,
    epochs=20,
    batch_size=10,
    patience=5,
    augment=False,
    monitor="accuracy",
)
MDABN_AGGREGATION = dataclasses.replace(MDABN, hidden_width=32)
