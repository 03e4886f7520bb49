"""All that touches `jax.core`, `jax.extend` or `jax.interpreters`, which change between releases.

Each primitive wraps a Python function of flat arrays, and adds only the rules that JAX's public
interface cannot express.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.extend import core, source_info_util
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[Array]
Types = tuple[Any, ...]

_NO_TRACE = core.get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_eager() -> bool:
    """Whether no `jit`, `grad` or other transformation is tracing."""
    return core.get_opaque_trace_state() == _NO_TRACE


def _primitive(name: str, run: Callable[..., Arrays], batch: Callable[..., Any]) -> core.Primitive:
    """A primitive that `run` evaluates, and whose `types` parameter describes its results."""

    def batch_if_mapped(axis: Any, operands: Arrays, axes: Sequence[Any], **params: Any) -> Any:
        if all(each is None for each in axes):
            return primitive.bind(*operands, **params), [None] * len(params["types"])
        types = tuple(core.unmapped_aval(axis.size, 0, each) for each in params["types"])
        return batch(axis.size, operands, axes, **params | {"types": types}), [0] * len(types)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(lambda *_, types, **params: types)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    return primitive


def _jvp_of(run: Callable[..., Arrays]) -> Callable[..., Any]:
    """The derivative rule that looks through a primitive to its function."""

    def rule(primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
        moving = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

        def of_moving(operands: dict[int, Array]) -> Arrays:
            return run(*(operands.get(at, each) for at, each in enumerate(primals)), **params)

        return jax.jvp(of_moving, ({at: primals[at] for at in moving},), (moving,))

    return rule


# A linear map that is known by its transpose.


def pushforward(
    pullback: Callable[[Arrays, Arrays], Arrays], residuals: Arrays, tangents: Arrays, like: Arrays
) -> Arrays:
    """Apply to `tangents` the linear map whose transpose is `pullback(residuals, cotangents)`.

    Reverse mode transposes this, and so runs `pullback` itself. Forward mode transposes `pullback`.
    """
    types = tuple(jax.typeof(each).to_tangent_aval() for each in like)
    return _pushforward.bind(
        *residuals, *tangents, pullback=pullback, n=len(residuals), types=types
    )


def _push(*operands: Array, pullback: Callable[..., Arrays], n: int, types: Types) -> Arrays:
    zeros = [ad.zeros_like_aval(each) for each in types]
    _, transposed = jax.vjp(functools.partial(pullback, list(operands[:n])), zeros)
    return transposed(list(operands[n:]))[0]


def _transpose_push(cotangents: Any, *operands: Any, pullback: Any, n: int, types: Types) -> Any:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(operands)
    gradients = pullback(list(operands[:n]), [ad.instantiate_zeros(each) for each in cotangents])
    pairs = zip(gradients, operands[n:], strict=True)
    return [None] * n + [each if ad.is_undefined_primal(at) else None for each, at in pairs]


def _batch_push(size: int, operands: Arrays, axes: Any, *, pullback: Any, n: int, types: Types):
    pairs = zip(operands[n:], axes[n:], strict=True)
    tangents = [batching.bdim_at_front(tangent, axis, size) for tangent, axis in pairs]
    mapped = jax.vmap(pullback, (list(axes[:n]), 0))
    return _pushforward.bind(*operands[:n], *tangents, pullback=mapped, n=n, types=types)


_pushforward = _primitive("pushforward", _push, _batch_push)
ad.primitive_jvps[_pushforward] = _jvp_of(_push)
ad.primitive_transposes[_pushforward] = _transpose_push


# A tangent that is not known.


def unknown_tangent(tangent: Array, message: str) -> Array:
    """NaN in forward mode, which computes even unused tangents. Reverse mode raises on use."""
    return _unknown.bind(tangent, message=message, types=(jax.typeof(tangent),))[0]


def _batch_unknown(size: int, operands: Arrays, axes: Any, **params: Any) -> Arrays:
    return _unknown.bind(jnp.moveaxis(operands[0], axes[0], 0), **params)


def _transpose_unknown(cotangents: Any, tangent: Any, *, message: str, types: Types) -> list[None]:
    if not isinstance(cotangents[0], ad.Zero):
        raise TypeError(message)
    return [None]


_unknown = _primitive("unknown_tangent", lambda x, **_: [x * np.nan], _batch_unknown)
ad.primitive_transposes[_unknown] = _transpose_unknown


# Float64 inside a program that has x64 off.


def call_with_x64(fn: Callable[[Arrays, bool], Arrays], operands: Arrays, types: Types) -> Arrays:
    """`fn(operands, True)` with x64 on, or `fn(operands, False)` on a TPU, which has no float64.

    `fn` is traced only when the program is lowered, so no transformation meets its wide types.
    """
    return _with_x64.bind(*operands, fn=fn, types=types)


def _run_with_x64(*operands: Array, fn: Callable[..., Arrays], types: Types) -> Arrays:
    with jax.enable_x64():
        return fn(operands, True)


def _lower_with_x64(context: Any, *operands: Any, **params: Any) -> Any:
    """Many primitives trace their own lowering, so x64 must be on for that too.

    Under `jax.export` it changes the type of the sizes that every lowered function is passed. So
    they are converted, and functions that were lowered outside are not reused.
    """
    wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    context = context.replace(
        module_context=context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        ),
        dim_var_values=[stablehlo.convert(wide, size) for size in context.dim_var_values],
    )
    with jax.enable_x64():
        return mlir.lower_fun(_run_with_x64)(context, *operands, **params)


def _batch_with_x64(size: int, operands: Arrays, axes: Any, *, fn: Any, types: Types) -> Arrays:
    def mapped(operands: Arrays, available: bool) -> Arrays:
        return jax.vmap(lambda *each: fn(each, available), tuple(axes))(*operands)

    return _with_x64.bind(*operands, fn=mapped, types=types)


_with_x64 = _primitive("call_with_x64", _run_with_x64, _batch_with_x64)
mlir.register_lowering(_with_x64, _lower_with_x64)
mlir.register_lowering(_with_x64, mlir.lower_fun(lambda *x, fn, types: fn(x, False)), "tpu")


# A product whose `vmap` is one product with a longer batch.


def rowwise_product(fn: Callable[..., Array], width: int, x: Array, *weights: Array) -> Array:
    """`fn(x, *weights)`, which is bilinear and maps each row of `x` to `width` numbers.

    Under `grad` of `vmap`, which is how an Equinox model trains, JAX runs a `custom_vjp`'s backward
    pass per example, with one weight gradient in memory for each. `custom_vmap` would prevent that,
    but has no reverse mode.
    """
    result = jax.typeof(x).update(shape=(*x.shape[:-1], width), weak_type=False)
    return _rowwise.bind(x, *weights, fn=fn, types=(result,))[0]


def _multiply(*operands: Array, fn: Callable[..., Array], types: Types) -> Arrays:
    return [fn(*operands)]


def _batch_rowwise(size: int, operands: Arrays, axes: Any, **params: Any) -> Arrays:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(functools.partial(_multiply, **params), tuple(axes))(*operands)
    return _rowwise.bind(jnp.moveaxis(operands[0], axes[0], 0), *operands[1:], **params)


def _transpose_rowwise(cotangents: Any, *operands: Any, fn: Any, types: Types) -> list[Any]:
    unknown = [ad.is_undefined_primal(each) for each in operands]
    zeros = {at: ad.zeros_like_aval(each.aval) for at, each in enumerate(operands) if unknown[at]}

    def of_unknown(linear: dict[int, Array]) -> Array:
        return fn(*(linear.get(at, each) for at, each in enumerate(operands)))

    (gradients,) = jax.vjp(of_unknown, zeros)[1](ad.instantiate_zeros(cotangents[0]))
    return [gradients.get(at) for at in range(len(operands))]


_rowwise = _primitive("rowwise_product", _multiply, _batch_rowwise)
ad.primitive_jvps[_rowwise] = _jvp_of(_multiply)
ad.primitive_transposes[_rowwise] = _transpose_rowwise


# A check of what a program is lowered for.


def checked_when_lowered(check: Callable[[str, Any], None], x: Array) -> Array:
    """`x`. Lowering calls `check` with each platform, and with its device or else `None`."""
    return _checked.bind(x, check=check, types=(jax.typeof(x),))[0]


def _lower_checked(context: Any, x: Any, *, check: Any, types: Types) -> list[Any]:
    module = context.module_context
    backend = None if module.lowering_parameters.for_export else module.backend
    for platform in context.platforms or module.platforms:
        names = platform, {"cuda": "gpu"}.get(platform)
        check(platform, backend.devices()[0] if backend and backend.platform in names else None)
    return [x]


def _batch_checked(size: int, operands: Arrays, axes: Any, **params: Any) -> Arrays:
    return _checked.bind(jnp.moveaxis(operands[0], axes[0], 0), **params)


_checked = _primitive("checked_when_lowered", lambda x, **_: [x], _batch_checked)
mlir.register_lowering(_checked, _lower_checked)


# A function that tells the compiler how to partition it.


def with_partitioning(fn: Callable[..., Any], custom: Callable[..., Any], *args: Any) -> Any:
    """`custom(*args)`, which is `fn` under `custom_partitioning`.

    That has no derivative, no `vmap` and no export. All three get `fn`.
    """
    operands, arguments = jax.tree.flatten(args)
    jaxpr, results = jax.make_jaxpr(custom, return_shape=True)(*args)
    flat = _partitioned.bind(
        *operands,
        fn=lambda *operands: jax.tree.leaves(fn(*arguments.unflatten(operands))),
        custom=jaxpr,
        types=tuple(jaxpr.out_avals),
    )
    return jax.tree.structure(results).unflatten(flat)


def _run_whole(*operands: Array, fn: Callable[..., Arrays], custom: Any, types: Types) -> Arrays:
    return fn(*operands)


def _lower_partitioned(context: Any, *operands: Any, fn: Any, custom: Any, types: Types) -> Any:
    module = context.module_context
    has_devices = getattr(module.axis_context, "device_assignment", None)
    can_call_back = has_devices and not module.lowering_parameters.for_export
    return mlir.lower_fun(core.jaxpr_as_fun(custom) if can_call_back else fn)(context, *operands)


def _batch_whole(size: int, operands: Arrays, axes: Any, *, fn: Any, **params: Any) -> Arrays:
    return jax.vmap(fn, tuple(axes))(*operands)


_partitioned = _primitive("with_partitioning", _run_whole, _batch_whole)
mlir.register_lowering(_partitioned, _lower_partitioned)
ad.primitive_jvps[_partitioned] = _jvp_of(_run_whole)


# A traced function that is run on values other than arrays.


class Equation(NamedTuple):
    """One operation of a traced function. `run` applies it to arrays, and gives a list."""

    name: str
    params: dict[str, Any]
    types: Types
    run: Callable[..., list[Any]]


def interpret(
    jaxpr: Any, args: Sequence[Any], kinds: Any, rule: Callable[[Equation, list[Any]], list[Any]]
) -> list[Any]:
    """Run `jaxpr`, and leave to `rule` each operation that has an operand of one of `kinds`."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
    last_use = {id(atom): each for each in jaxpr.eqns for atom in each.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for each in jaxpr.eqns:
        operands, primitive, source = list(map(read, each.invars)), each.primitive, each.source_info
        run = functools.partial(_bind, each)
        scope = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=scope), each.ctx.manager:
            if any(isinstance(operand, kinds) for operand in operands):
                params = each.params | (
                    _scan_sizes(each.params) if primitive.name == "scan" else {}
                )
                types = tuple(result.aval for result in each.outvars)
                results = rule(Equation(primitive.name, params, types, run), operands)
            else:
                results = run(*operands)
        values.update(zip(each.outvars, results, strict=True))
        # An eager call would otherwise hold every intermediate array until it ends.
        for atom in each.invars:
            if last_use[id(atom)] is each and not isinstance(atom, core.Literal):
                values.pop(atom, None)
    return list(map(read, jaxpr.outvars))


def _bind(equation: Any, *operands: Any) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _scan_sizes(params: dict[str, Any]) -> dict[str, int]:
    """JAX 0.10's parameters. JAX 0.12 has a tree of constants, carries and rows in their place."""
    if "ft_in" not in params:
        return {}
    constants, carry, _ = params["ft_in"].unpack()
    return {"num_consts": len(constants), "num_carry": len(carry)}


# A function that compares by what it computes.


class Program:
    """A traced function, as `program(constants, *args)`. Equal programs share a compilation."""

    def __init__(self, jaxpr: core.Jaxpr):
        self._jaxpr = jaxpr
        self._content = str(jaxpr), *map(_exactly, _embedded_values(jaxpr))

    def __call__(self, constants: Arrays, *args: Array) -> Arrays:
        return core.jaxpr_as_fun(core.ClosedJaxpr(self._jaxpr, constants))(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, Arrays]:
    """What `fn` computes now, and the arrays that it closes over."""
    # JAX keeps traces by function, and would miss a change in what an old one closes over.
    closed = jax.make_jaxpr(lambda *args: fn(*args))(*args)
    return Program(closed.jaxpr), closed.consts


def _embedded_values(jaxpr: Any) -> Iterator[Any]:
    """The numbers that a jaxpr's text rounds or leaves out."""
    for atoms in (jaxpr.outvars, *(each.invars for each in jaxpr.eqns)):
        yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from getattr(inner, "consts", ())
                yield from _embedded_values(getattr(inner, "jaxpr", inner))


def _exactly(value: Any) -> Hashable:
    if jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
