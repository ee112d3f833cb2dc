"""Classifiers on fixed features, as pure functions that work under ``jit`` and ``vmap``."""

from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from covidjax.heads import broad, dense, dln, kernel, representation, single_layer
from covidjax.heads.closed_form import Family
from covidjax.heads.interface import FitFn, FitResult, Rows, ScoreFn
from covidjax.heads.readout import is_fixed_penalty

HeadState: TypeAlias = (
    broad.State | dense.State | dln.State | kernel.State | representation.State | single_layer.State
)
HeadConfig: TypeAlias = (
    broad.Config
    | dense.Config
    | dln.Config
    | kernel.Config
    | representation.Config
    | single_layer.Config
)

StateT = TypeVar("StateT", bound=HeadState)
ConfigT = TypeVar("ConfigT", bound=HeadConfig)


class Head(NamedTuple, Generic[StateT, ConfigT]):
    """A registered head: its functions, its state type and its default config.

    Attributes:
        fit: Returns the fitted state; see :class:`covidjax.heads.interface.FitFn`. None for a head
            that is trained with its backbone.
        scores: Returns class scores; see :class:`covidjax.heads.interface.ScoreFn`.
        state: The state's type, a flat named tuple of arrays.
        config: The default settings, a frozen dataclass. If it has a field ``positive``, training
            sets that to the index of the positive class.
        family: For a closed-form head, the solver, which lets a sweep reuse work across settings.
        grid: Candidate values by setting name. Training selects among them by cross-validation.
        dtype: The widest dtype that ``fit`` needs, for a head without a ``family``.
    """

    fit: FitFn[StateT, ConfigT] | None
    scores: ScoreFn[StateT]
    state: type[StateT]
    config: ConfigT
    family: Family[Any, Any] | None = None
    grid: dict[str, list[float]] | None = None
    dtype: DTypeLike = jnp.float32

    def list_dtypes(self, config: ConfigT, feature_count: int) -> tuple[DTypeLike, ...]:
        """Return the dtypes to try, in order, until a fit converges."""
        return self.family.list_dtypes(config, feature_count) if self.family else (self.dtype,)

    def has_holdout_scores(self, config: ConfigT) -> bool:
        """Whether a fit gives ``FitResult.holdout_scores``, so that no inner folds are needed."""
        return self.family is not None and not is_fixed_penalty(vars(config)["penalty"])

    def try_fit(
        self, key: Array, rows: Rows[Array], config: ConfigT, dtype: DTypeLike
    ) -> tuple[FitResult[StateT], Array]:
        """Fit once, without a retry in a wider dtype.

        Args:
            key: The PRNG key of all random draws.
            rows: The training rows, with packed groups if the head has a ``family``.
            config: The head's settings.
            dtype: One of ``list_dtypes``.

        Returns:
            The result, and a scalar flag that is true if the fit converged.
        """
        if self.family:
            return self.family.try_fit(key, rows, config, dtype)
        assert self.fit is not None
        features, targets, weights, groups, validation = rows
        state = self.fit(key, features, targets, weights, config, groups, validation)
        is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)])
        return FitResult(state), is_finite.all()


def _make_head(module: ModuleType, config: ConfigT, **grid: list[float]) -> Head[Any, ConfigT]:
    family = getattr(module, "FAMILY", None)
    dtype = getattr(module, "FIT_DTYPE", jnp.float32)
    return Head(module.fit, module.scores, module.State, config, family, grid, dtype)


_PAPER_GRID: dict[str, list[float]] = {"n_enhancement": [100, 300, 500], "lambda1": [1e-3, 1.0]}

# The state and config types differ from entry to entry.
HEADS: dict[str, Head[Any, Any]] = {
    "bagged-dln": _make_head(dln, dln.Config()),
    "bagged-dln-case1": _make_head(dln, dln.PAPER_CONFIGS[1]),
    "bagged-dln-case2": _make_head(dln, dln.PAPER_CONFIGS[2]),
    "dln": _make_head(dln, dln.SINGLE_NETWORK_CONFIG),
    "dense": Head(None, dense.scores, dense.State, dense.Config()),
    "ridge": _make_head(single_layer, single_layer.Config("ridge")),
    "snn": _make_head(single_layer, single_layer.Config("snn")),
    "elm": _make_head(single_layer, single_layer.Config("elm")),
    "rvfl": _make_head(single_layer, single_layer.Config("rvfl")),
    "kernel": _make_head(kernel, kernel.Config()),
    "bls": _make_head(broad, broad.Config("sparse", competitive=False)),
    "elmae-bls": _make_head(broad, broad.Config("elmae", competitive=False)),
    "ccrae": _make_head(broad, broad.Config(n_windows=1, window_size=200, n_enhancement=0)),
    "ccbls": _make_head(broad, broad.Config()),
    "bls-paper": _make_head(
        broad, broad.Config("sparse", competitive=False, penalty=broad.PAPER_PENALTY), **_PAPER_GRID
    ),
    "ccbls-paper": _make_head(
        broad, broad.Config(penalty=broad.PAPER_PENALTY), **_PAPER_GRID, lambda2=[0.01, 1.0]
    ),
    "ccbls-ranks": _make_head(
        broad,
        broad.Config(activation="tanh", ranks=True, penalty=2.0**-10),
        n_windows=[20, 60],
        n_enhancement=[100, 300],
        lambda1=[1e-3, 1.0],
        lambda2=[0.01, 1.0],
        penalty=[2.0**-20, 2.0**-15, 2.0**-10, 2.0**-5],
    ),
    "src": _make_head(representation, representation.Config("src")),
    "crc": _make_head(representation, representation.Config("crc")),
    "ccrc": _make_head(representation, representation.Config("ccrc")),
}
