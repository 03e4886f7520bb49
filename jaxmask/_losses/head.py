"""The token losses behind a linear head, a slab of kept tokens at a time.

Autodiff would hold every slab's logits, and cannot reverse a loop whose length is traced.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import by_platform
from jaxmask._core.precision import power_of_two_below
from jaxmask._losses.kept_rows import Slab, all_at_once, over_kept
from jaxmask._losses.token_losses import Formula, token_losses
from jaxmask._ops.tuning import CPU, Accelerator, HeadSlabs

# With so few classes, moving a token costs more than its logits do.
_FEW_CLASSES = 64
# Matmul kernels work on tiles of up to so many rows.
_TILE = 128


class Head(NamedTuple):
    """All that has a gradient. `hidden` is a matrix, in the dtype of `table`."""

    hidden: Any
    table: Any
    bias: Any
    formula: Formula


def head_losses(head: Head, labels: Array, kept: Array) -> Array:
    """Each token's loss. The backward pass makes the logits again: four matmuls in all."""
    return _each(_precision(), head, labels, kept)


def head_total(head: Head, labels: Array, kept: Array, shares: Array) -> Array:
    """`sum(shares * losses)`. Its gradient is known up to a factor, so three matmuls make both."""
    return _total(_precision(), head, labels, kept, shares)


def _precision() -> Any:
    """As it is now. The rules are traced later, outside any `jax.default_matmul_precision`."""
    return getattr(jax.config, "jax_default_matmul_precision")  # noqa: B009


# One slab.


def _matmul(precision: Any, spec: str, a: Array, b: Array) -> Array:
    dtype = jnp.float64 if b.dtype == jnp.float64 else jnp.float32
    return jnp.einsum(spec, a.astype(b.dtype), b, precision=precision, preferred_element_type=dtype)


def _logits(precision: Any, head: Head, hidden: Array) -> Array:
    logits = _matmul(precision, "tf,cf->tc", hidden, head.table)
    return logits if head.bias is None else logits + head.bias[None]


def _slab_losses(precision: Any, head: Head, live: Array, slab: Any) -> tuple[None, Array]:
    hidden, labels = slab
    return None, token_losses(_logits(precision, head, hidden), labels, live, head.formula)


def _slab_gradients(precision: Any, wanted: Head, head: Head, live: Array, slab: Any) -> Any:
    hidden, labels, cotangent = slab

    def of_logits(logits: Array, moving: Formula) -> Array:
        formula = Formula(
            *(a if b is None else b for a, b in zip(head.formula, moving, strict=True))
        )
        return token_losses(logits, labels, live, formula)

    moving = Formula(*(a if b else None for a, b in zip(head.formula, wanted.formula, strict=True)))
    losses, pullback = jax.vjp(of_logits, _logits(precision, head, hidden), moving)
    grad_logits, grad_formula = pullback(cotangent)
    grad_hidden = grad_table = grad_bias = None
    if wanted.hidden:
        grad_hidden = _matmul(precision, "tc,cf->tf", grad_logits, head.table)
    if wanted.table:
        grad_table = _matmul(precision, "tc,tf->cf", grad_logits, hidden)
    if wanted.bias:
        grad_bias = grad_logits.sum(0)
    return Head(None, grad_table, grad_bias, grad_formula), (losses, grad_hidden)


# All the slabs.


def _sweep(fn: Slab, head: Head, kept: Array, *per_token: Array) -> tuple[Any, Any]:
    classes, features = head.table.shape
    shared, tall = head._replace(hidden=None), (head.hidden, *per_token)
    if classes <= _FEW_CLASSES:
        return all_at_once(fn, shared, kept, tall)

    def run(sizes: HeadSlabs) -> tuple[Any, Any]:
        tokens = min(max(features, sizes.fewest_tokens), sizes.most_tokens)
        height = max(tokens, sizes.logits // classes) // _TILE * _TILE
        return over_kept(fn, height, shared, kept, tall)

    return by_platform({"cpu": lambda: run(CPU.HEAD)}, lambda: run(Accelerator.HEAD))


def _losses(precision: Any, head: Head, labels: Array, kept: Array) -> Array:
    return _sweep(functools.partial(_slab_losses, precision), head, kept, labels)[1]


def _losses_and_gradients(
    precision: Any, wanted: Head, head: Head, labels: Array, kept: Array, cotangent: Array
) -> tuple[Array, Head]:
    """The gradients are in the working dtype, and `None` where they are not `wanted`."""
    fn = functools.partial(_slab_gradients, precision, wanted)
    gradients, (losses, grad_hidden) = _sweep(fn, head, kept, labels, cotangent)
    return losses, gradients._replace(hidden=grad_hidden)


# The rules.


@jax.tree_util.register_static
class _Plan(NamedTuple):
    """Which gradients are asked for, and the dtype of the matmuls' operands."""

    wanted: Head
    dtype: Any

    @staticmethod
    def of(head: Head) -> "_Plan":
        return _Plan(jax.tree.map(lambda x: x.perturbed, head), head.table.value.dtype)

    def rounded(self, gradients: Head) -> Head:
        hidden, table = jax.tree.map(lambda x: x.astype(self.dtype), gradients[:2])
        return gradients._replace(hidden=hidden, table=table)


def _each_forward(precision: Any, *operands: Any) -> tuple[Array, Any]:
    values = custom_vjp_primal_tree_values(operands)
    return _losses(precision, *values), (_Plan.of(operands[0]), values)


def _each_backward(precision: Any, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    plan, (head, labels, kept) = saved
    _, gradients = _losses_and_gradients(precision, plan.wanted, head, labels, kept, cotangent)
    return plan.rounded(gradients), None, None


def _total_primal(precision: Any, head: Head, labels: Array, kept: Array, shares: Array) -> Array:
    return jnp.sum(shares * _losses(precision, head, labels, kept))


def _total_forward(precision: Any, *operands: Any) -> tuple[Array, Any]:
    plan, (head, labels, kept, shares) = (
        _Plan.of(operands[0]),
        custom_vjp_primal_tree_values(operands),
    )
    scale = _loss_scale(head, shares)
    losses, gradients = _losses_and_gradients(
        precision, plan.wanted, head, labels, kept, shares * scale
    )
    return jnp.sum(shares * losses), (plan, gradients, scale, losses)


def _total_backward(precision: Any, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    plan, gradients, scale, losses = saved
    gradients = jax.tree.map(lambda x: x * (cotangent / scale), gradients)
    return plan.rounded(gradients), None, None, cotangent * losses


def _loss_scale(head: Head, shares: Array) -> Array:
    """The caller's own comes too late to keep the logits' gradient from underflowing float16."""
    if head.table.dtype != jnp.float16:
        return jnp.ones((), shares.dtype)
    largest = jnp.abs(shares).max(initial=0)
    if head.formula.class_weights is not None:
        largest *= jnp.abs(head.formula.class_weights).max()
    return 2.0**10 / power_of_two_below(jnp.where(largest == 0, 1, largest))


_each = custom_vjp(_each_forward, _each_backward, primal=_losses, static=1, symbolic_zeros=True)
_total = custom_vjp(
    _total_forward, _total_backward, primal=_total_primal, static=1, symbolic_zeros=True
)
