"""Conversion of a JAX function to an ONNX graph, with jax2onnx.

While jax2onnx traces, it replaces functions of JAX and Flax by its own primitives. Those lack some
batching rules, and would stay in the cache of every jitted function that they pass through. So a
function is first traced by JAX alone, and jax2onnx traces only the primitives that result.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import onnx
import onnx_ir
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from jax2onnx import to_onnx
from onnx_ir.passes import common as passes

from covidjax.core.implementation import use_implementation
from covidjax.export.rewrites import REWRITES

OPSET = 21
# The primitives that only wrap a jaxpr, and the parameter that holds it. jax2onnx lacks the last.
CALL_PARAMETERS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def convert_function(
    function: Callable[..., dict[str, Array]], inputs: Mapping[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """Return the graph of ``function``, which takes ``inputs`` in order and names its outputs."""
    specs = list(inputs.values())
    with use_implementation("plain"):
        jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*specs)
    rewritten = jax.make_jaxpr(lambda *arrays: _replay_jaxpr(jaxpr, arrays))(*specs)
    proto = to_onnx(
        jaxpr_as_fun(rewritten),
        specs,
        opset=OPSET,
        input_names=list(inputs),
        output_names=sorted(outputs),  # the order in which JAX flattens a dictionary
    )
    # XLA would make these simplifications. ONNX Runtime warns about every unused constant.
    graph = onnx_ir.from_proto(proto)
    passes.LiftSubgraphInitializersToMainGraphPass()(graph)
    passes.DeduplicateHashedInitializersPass()(graph)
    passes.CommonSubexpressionEliminationPass()(graph)
    passes.RemoveUnusedNodesPass()(graph)
    return onnx_ir.to_proto(graph)


def _replay_jaxpr(closed_jaxpr: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr with its calls and branches inlined, and with ``REWRITES`` applied."""
    jaxpr = closed_jaxpr.jaxpr
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*closed_jaxpr.consts, *arguments], strict=True))

    def get_values(atoms: Sequence[Var | Literal]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, get_values(equation.invars)
        if primitive.name in CALL_PARAMETERS:
            results = _replay_jaxpr(equation.params[CALL_PARAMETERS[primitive.name]], operands)
        elif primitive.name == "cond":  # jax2onnx converts two branches only
            index, *operands = operands
            cases = [_replay_jaxpr(branch, operands) for branch in equation.params["branches"]]
            results = [lax.select_n(index, *outputs) for outputs in zip(*cases, strict=True)]
        elif primitive.name in REWRITES:
            results = [REWRITES[primitive.name](*operands, **equation.params)]
        else:
            results = primitive.bind(*operands, **equation.params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return get_values(jaxpr.outvars)
