"""Running code that was written for arrays on sparse matrices.

The code is traced as if they were dense, and its operations are then replayed. Those that touch no
sparse matrix run as they are. Control flow is staged again around the replay of its body.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmask._core.primitives import Equation, interpret
from jaxmask._core.trees import is_array, split_leaves
from jaxmask._sparse import patched, views
from jaxmask._sparse.base import Implementation, check_implementation, is_sparse
from jaxmask._sparse.patched import PatchedTable
from jaxmask._sparse.views import View

P = ParamSpec("P")
R = TypeVar("R")
Values = list[Any]
Run = Callable[[Any, Values], Values]


def sparsify(fn: Callable[P, R], *, implementation: Implementation | None = None) -> Callable[P, R]:
    """Let `fn`, which expects arrays, take sparse matrices anywhere in its arguments.

    Matmuls and einsums become the sparse product, inside `jit`, `vmap`, `scan`, `while_loop`,
    `cond` and `checkpoint` too. A matrix may be transposed, cast, scaled, split into heads, or
    taken from a stack on the way. An operation that would need the dense matrix raises `TypeError`,
    and names itself. Put `jax.jit` and `jax.grad` outside.

    Args:
        fn: It must be traceable, as for `jax.jit`. Only its arguments can be sparse, not what it
            closes over. Other arguments reach it as they are, and it may change NNX variables.
        implementation: As in `sparse_matmul`.

    Examples:
        >>> w = jm.prune(jnp.array([[1.0, -4.0], [3.0, 2.0]]), 1, 0.5)
        >>> print(jm.sparsify(jnp.einsum)("bi,oi->bo", jnp.ones((1, 2)), w))
        [[-4.  3.]]
    """
    check_implementation(implementation)
    traced: Callable[..., Any] = fn

    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nodes, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_structured)
        given = {at: _enter(node) for at, node in enumerate(nodes) if _is_structured(node)}
        rebuilds = []

        def on_dense(dense: dict[int, Any]) -> Values:
            args, kwargs = structure.unflatten(dense.get(at, node) for at, node in enumerate(nodes))
            copies = [(each, each.get_value()) for each in _variables((args, kwargs))]
            result = traced(*args, **kwargs)
            values = ((at, each.get_value(), old) for at, (each, old) in enumerate(copies))
            changed = {at: new for at, new, old in values if new is not old}
            arrays, rebuild = split_leaves((result, changed), is_array)
            rebuilds.append(rebuild)
            return arrays

        jaxpr = jax.make_jaxpr(on_dense)({at: _stand_in(each) for at, each in given.items()})
        results = _run(implementation, jaxpr, list(given.values()))
        result, changed = rebuilds[0](map(_leave, results))
        variables = _variables((args, kwargs))
        for at, value in changed.items():
            variables[at].set_value(value)
        return result

    return call


def _run(implementation: Implementation | None, jaxpr: Any, args: Values) -> Values:
    return interpret(jaxpr, args, View | PatchedTable, functools.partial(_apply, implementation))


def _apply(implementation: Implementation | None, equation: Equation, operands: Values) -> Values:
    name, params = equation.name, equation.params
    if name in ("jit", "closed_call"):
        return _run(implementation, params.get("jaxpr") or params["call_jaxpr"], operands)
    if name in _CONTROL_FLOW:
        return _staged(implementation, name, tuple(params.items()), operands)
    if any(isinstance(each, View) for each in operands):
        result = views.apply(equation, list(map(patched.as_array, operands)), implementation)
    else:
        result = patched.apply(equation, operands)
    if result is NotImplemented:
        return equation.run(*map(patched.as_array, operands))
    return [_typed(result, *equation.types)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _staged(implementation: Any, name: str, params: Any, operands: Values) -> Values:
    """Each replay makes new functions, which an eager call would compile again without this."""
    return _CONTROL_FLOW[name](functools.partial(_run, implementation), operands, **dict(params))


def _is_structured(node: Any) -> bool:
    return is_sparse(node) or isinstance(node, PatchedTable)


def _variables(tree: Any) -> list[Any]:
    """NNX's mutable state, such as batch statistics. The traced code changes only copies of it."""

    def is_variable(node: Any) -> bool:
        return hasattr(type(node), "set_value") and not jax.tree_util.all_leaves([node])

    def stops(node: Any) -> bool:
        return is_variable(node) or _is_structured(node)

    return list(filter(is_variable, jax.tree.leaves(tree, is_leaf=stops)))


def _enter(node: Any) -> View | PatchedTable:
    return View.of(node) if is_sparse(node) else node


def _leave(result: Any) -> Any:
    if isinstance(result, View):
        return result.as_matrix("return")
    return jnp.asarray(patched.as_array(result))


def _stand_in(value: View | PatchedTable) -> jax.ShapeDtypeStruct:
    """The type of the dense array. A table keeps its sharding; a matrix's is that of its blocks."""
    own = jax.typeof(jax.tree.leaves(value)[0])
    sharding = own.sharding if isinstance(value, PatchedTable) and any(own.sharding.spec) else None
    return jax.ShapeDtypeStruct(
        value.shape, own.dtype, sharding=sharding, manual_axis_type=own.manual_axis_type
    )


def _typed(result: Any, wanted: Any) -> Any:
    """On explicit axes, the operations that follow were traced for one sharding."""
    if is_array(result) and wanted.sharding.mesh.explicit_axes:
        return jax.sharding.reshard(result, wanted.sharding)
    return result


def _checkpoint(run: Run, operands: Values, *, jaxpr: Any, prevent_cse: Any, policy: Any, **_: Any):
    body = functools.partial(run, jaxpr)
    return jax.checkpoint(body, prevent_cse=bool(prevent_cse), policy=policy)(operands)


def _cond(run: Run, operands: Values, *, branches: Any, **params: Any) -> Values:
    bodies = [functools.partial(run, branch, operands[1:]) for branch in branches]
    if platforms := params.get("branches_platforms"):
        pairs = zip(platforms, bodies, strict=True)
        return lax.platform_dependent(**{n: body for of, body in pairs for n in of or ["default"]})
    return lax.switch(operands[0], bodies)


def _while(run: Run, operands: Values, *, cond_nconsts: int, body_nconsts: int, **jaxprs: Any):
    for_cond, for_body, first = _split(operands, cond_nconsts, body_nconsts)
    return lax.while_loop(
        lambda carry: run(jaxprs["cond_jaxpr"], for_cond + carry)[0],
        lambda carry: run(jaxprs["body_jaxpr"], for_body + carry),
        first,
    )


def _scan(
    run: Run, operands: Values, *, jaxpr: Any, num_consts: int, num_carry: int, **params: Any
):
    constants, first, rows = _split(operands, num_consts, num_carry)
    rows = [
        each.stacked("scan") if isinstance(each, View) else patched.as_array(each) for each in rows
    ]

    def step(carry: Values, row: Values) -> tuple[Values, Values]:
        results = run(jaxpr, constants + carry + row)
        return results[:num_carry], list(map(patched.as_array, results[num_carry:]))

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, outputs = lax.scan(step, first, rows, **options)
    return last + outputs


def _split(operands: Values, first: int, second: int) -> tuple[Values, Values, Values]:
    return operands[:first], operands[first : first + second], operands[first + second :]


_CONTROL_FLOW: dict[str, Callable[..., Values]] = {
    "remat2": _checkpoint,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
