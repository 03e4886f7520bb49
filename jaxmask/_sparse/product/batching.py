"""`vmap` over the dense operand of a product, as one product with a longer batch.

Under `grad` of `vmap`, which is how an Equinox model trains, JAX runs a `custom_vjp`'s backward
pass per example and sums afterwards, with one weight gradient in memory for each. `custom_vmap`
would prevent that, but has no reverse mode. So here is a primitive whose batching rule is all that
it adds: every other transformation sees the function that it wraps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmask._core.sharding import vary_alike

_primitive = Primitive("block_sparse_product")


def rowwise(fn: Callable[..., Array], width: int, x: Array, *weights: Array) -> Array:
    """`fn(x, *weights)`, which maps each row of `x`, under any leading axes, to `width` numbers."""
    return _primitive.bind(*vary_alike(x, *weights), fn=fn, width=width)


def _call(*operands: Array, fn: Callable[..., Array], width: int) -> Array:
    return fn(*operands)


def _result_type(x: Any, *weights: Any, fn: Callable[..., Array], width: int) -> Any:
    return x.update(shape=(*x.shape[:-1], width), weak_type=False)


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(functools.partial(_call, **params), tuple(axes))(*operands), 0
    return _primitive.bind(jnp.moveaxis(operands[0], axes[0], 0), *operands[1:], **params), 0


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {at: each for at, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def of_moving(operands: dict[int, Array]) -> Array:
        return _call(*(operands.get(at, each) for at, each in enumerate(primals)), **params)

    return jax.jvp(of_moving, ({at: primals[at] for at in moving},), (moving,))


_primitive.def_impl(_call)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_call, multiple_results=False))
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
