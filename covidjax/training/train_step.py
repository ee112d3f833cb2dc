"""The compiled training step for any network."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from covidjax.backbones.initialization import Variables, drop_variables, merge_variables
from covidjax.backbones.layers import Dense
from covidjax.backbones.recipes import Recipe
from covidjax.backbones.region_pooling import call_backbone
from covidjax.core.devices import REPLICATED, SHARDED, replicate_tree
from covidjax.training.augmentation import augment_image

# Each call allocates its working memory, and on a CPU the page faults cost most of a step's time.
IMAGES_PER_CALL = 160
T = TypeVar("T")
LossFn = Callable[[Array, Array], Array]  # from logits and labels to the mean loss


class Network(nn.Module):
    """A backbone with float32 linear layers on top. It adds ``logits`` to the activations."""

    backbone: nn.Module
    class_count: int
    hidden_width: int = 0

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> dict[str, Array]:
        activations = call_backbone(self.backbone, images, train)
        features = activations["features"]
        if self.hidden_width:
            features = Dense(self.hidden_width, name="hidden")(features)
        return activations | {"logits": Dense(self.class_count, name="dense")(features)}


class TrainState(NamedTuple):
    step: Array
    variables: Variables  # excludes the frozen ones
    optimizer_state: optax.OptState


class Batches(NamedTuple):
    """The input of several training steps.

    Attributes:
        images: Shape (steps, batch, size, size), or (steps, batch, 2, size, size) for lung crops.
        labels: Class indices of shape (steps, batch), or masks with the shape of ``images``.
        step_count: The number of steps to take. The remaining batches are padding.
    """

    images: np.ndarray | Array
    labels: np.ndarray | Array
    step_count: int | Array


def compute_cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """Everything that is constant across steps. Only a static field's change recompiles."""

    network: nn.Module = dataclasses.field(metadata={"static": True})
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    mesh: Mesh = dataclasses.field(metadata={"static": True})
    frozen_variables: Variables
    seed: ArrayLike
    steps_per_epoch: ArrayLike
    epochs: ArrayLike
    compute_loss: LossFn = dataclasses.field(
        default=compute_cross_entropy, metadata={"static": True}
    )

    @property
    def steps_per_call(self) -> int:
        return max(IMAGES_PER_CALL // self.recipe.batch_size, 1)

    def make_optimizer(self) -> optax.GradientTransformation:
        def get_learning_rate(step: Any) -> Any:
            multiplier = self.recipe.schedule(step, self.steps_per_epoch, self.epochs)
            return self.recipe.learning_rate * multiplier

        return self.recipe.optimizer(get_learning_rate)


def choose_training_dtype() -> DTypeLike:
    """Return the dtype that a network computes in. Its variables stay in float32."""
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def create_train_state(trainer: Trainer, variables: Variables) -> TrainState:
    """Return the state before the first step, as a copy whose buffers can be donated."""
    trainable = drop_variables(variables, trainer.frozen_variables)
    return _copy_variables_into_state(trainer, replicate_tree(trainable, trainer.mesh))


@jax.jit
def _copy_variables_into_state(trainer: Trainer, variables: Variables) -> TrainState:
    optimizer_state = trainer.make_optimizer().init(variables["params"])
    state = TrainState(jnp.int32(0), jax.tree.map(jnp.copy, variables), optimizer_state)
    return _constrain_sharding(trainer, REPLICATED, state)


@partial(jax.jit, donate_argnames="state")
def run_train_steps(
    trainer: Trainer, state: TrainState, batches: Batches
) -> tuple[TrainState, Array]:
    """Take one optimizer step per batch, and return the state and the sum of the batch losses.

    Each batch is sharded over the mesh, even if its size is not divisible by the device count.
    Batch norm still uses the statistics of the whole batch.
    """
    optimizer, frozen = trainer.make_optimizer(), trainer.frozen_variables

    def run_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, loss_sum = carry
        images, labels = batches.images[index], batches.labels[index]
        step_key = jax.random.fold_in(jax.random.key(trainer.seed), state.step)
        keys = jax.random.split(step_key, len(images) + 1)
        images = _constrain_sharding(trainer, SHARDED, images)
        if trainer.recipe.augment:
            images = jax.vmap(augment_image)(keys[:-1], images)

        def compute_loss(params: Variables) -> tuple[Array, Variables]:
            variables = merge_variables(frozen, state.variables | {"params": params})
            activations, batch_stats = trainer.network.apply(
                variables, images, True, mutable="batch_stats", rngs={"dropout": keys[-1]}
            )
            loss = trainer.compute_loss(activations["logits"], labels)
            return loss, drop_variables(dict(batch_stats), frozen)

        params = state.variables["params"]
        (loss, batch_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
        variables = batch_stats | {"params": optax.apply_updates(params, updates)}
        return TrainState(state.step + 1, variables, optimizer_state), loss_sum + loss

    result = jax.lax.fori_loop(0, batches.step_count, run_step, (state, jnp.float32(0)))
    return _constrain_sharding(trainer, REPLICATED, result)


def _constrain_sharding(trainer: Trainer, specification: PartitionSpec, tree: T) -> T:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(trainer.mesh, specification))
