"""Blocks that are spread over devices: each multiplies its share, and the results are summed.

A share is a matrix with a traced pattern. Only the compiler knows how an array is sharded on
automatic axes, so the choice is made when it asks, through `custom_partitioning`.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.primitives import with_partitioning
from jaxmask._core.trees import is_array
from jaxmask._ops.block_matmul.tiling import Blocks, Layout, TracedTiling

Multiply = Callable[[Array, Blocks, Layout], Array]
Axes = tuple[Hashable, ...]


def may_be_split(blocks: Blocks) -> bool:
    """Explicit axes say whether the blocks are spread. Automatic ones only whether they can be."""

    def of(stack: Array) -> bool:
        sharding = jax.typeof(stack).sharding
        mesh, spec = sharding.mesh, sharding.spec
        sizes = (mesh.shape[axis] for axis in (*mesh.auto_axes, *_axes(spec, -3)))
        return not mesh.manual_axes and any(n > 1 and stack.shape[-3] % n == 0 for n in sizes)

    return any(of(stack) for stack in blocks if is_array(stack) and stack.size)


def multiply(on_one_device: Multiply, x: Array, blocks: Blocks, layout: Layout) -> Array:
    tiling = layout.whole
    counts = [jax.eval_shape(tiling.tiles, (stack,)).shape[0] for stack in blocks]
    pieces = lax.split(jnp.stack([tiling.rows, tiling.cols], 1), counts)
    places = tuple(each.reshape(len(of), -1, 2) for each, of in zip(pieces, blocks, strict=True))
    static = None if isinstance(tiling, TracedTiling) else layout
    down, across = tiling.down, tiling.across

    def of_share(whole: bool, x: Array, blocks: Blocks, places: Blocks) -> Array:
        if whole and static:
            return on_one_device(x, blocks, static)
        rows, cols = jnp.concatenate([each.reshape(-1, 2) for each in places]).T
        share = TracedTiling(down, across, rows, cols)
        return on_one_device(x, blocks, Layout(share, share))

    return _product(of_share, x, blocks, places)


class _Split(NamedTuple):
    """The mesh axes of the batch and of the blocks, and which stacks the latter divide."""

    batch: Axes
    blocks: Axes
    divided: list[bool]

    @classmethod
    def of(cls, mesh: Any, x: Any, stacks: Sequence[Any]) -> "_Split":
        def fitting(axes: Axes, array: Any) -> Axes:
            return axes if array.shape[0] % math.prod(mesh.shape[a] for a in axes) == 0 else ()

        batch = fitting(_axes(x.sharding.spec, 0), x)
        # On an axis that the batch has too, as in FSDP, the batch is what a device has a share of.
        own = (tuple(a for a in _axes(s.sharding.spec, 0) if a not in batch) for s in stacks)
        blocks = next(filter(None, map(fitting, own, stacks)), ())
        return cls(batch, blocks, [bool(fitting(blocks, stack)) for stack in stacks])

    def product(self, of_share: Any, x: Array, blocks: Blocks, places: Blocks) -> Array:
        """This device's term. A stack that every device holds counts on the first alone."""
        if self.blocks:
            is_first = lax.axis_index(self.blocks) == 0
            pairs = zip(blocks, self.divided, strict=True)
            blocks = tuple(each if own else jnp.where(is_first, each, 0) for each, own in pairs)
        return of_share(not self.blocks, x, blocks, places)

    def shardings(self, mesh: Any) -> tuple[NamedSharding, tuple[NamedSharding, ...]]:
        """Of an array with a row per example, and of each stack."""
        specs = (self.batch, *(self.blocks if own else () for own in self.divided))
        rows, *stacks = (NamedSharding(mesh, PartitionSpec(axes or None)) for axes in specs)
        return rows, tuple(stacks)


def _value(of_share: Any, split: _Split, *operands: Any) -> Array:
    return lax.psum(split.product(of_share, *operands), split.blocks)


def _gradients(
    of_share: Any, split: _Split, x: Array, blocks: Blocks, places: Blocks, g: Array
) -> tuple[Array, Blocks]:
    product = functools.partial(split.product, of_share, places=places)
    dx, dblocks = jax.vjp(product, x, blocks)[1](g)
    summed = (
        lax.psum(each, split.batch + (() if own else split.blocks))
        for each, own in zip(dblocks, split.divided, strict=True)
    )
    return lax.psum(dx, split.blocks), tuple(summed)


def _partitioned(fn: Callable[..., Any], of_share: Any, *operands: Any) -> Any:
    """`fn` is `_value` or `_gradients`. In the sharding rule, `b` is the batch and `t` a count."""
    stacks, is_value = range(len(operands[1])), fn is _value

    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
        split = _Split.of(mesh, *arguments[:2])
        rows, blocks = split.shardings(mesh)
        results = rows if is_value else (rows, blocks)

        def on_share(*operands: Any) -> Any:
            # The compiler calls this under whatever mesh its own caller has set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return fn(of_share, split, *operands)

        return mesh, on_share, results, (rows, blocks, blocks, rows)[: len(arguments)]

    # `custom_partitioning` takes constants only inside a `jit`.
    @jax.jit
    def whole(*operands: Any) -> Any:
        return fn(of_share, _Split((), (), [False for _ in stacks]), *operands)

    blocks = ", ".join(f"t{k} h{k} w{k}" for k in stacks)
    given = ", ".join(["b i", blocks, *(f"t{k} p{k} q{k}" for k in stacks)])
    custom = custom_partitioning(whole)
    custom.def_partition(
        partition,
        sharding_rule=f"{given} -> b o" if is_value else f"{given}, b o -> b i, {blocks}",
    )
    return with_partitioning(whole, custom, *operands)


_product = custom_vjp(
    lambda of_share, *operands: (_partitioned(_value, of_share, *operands), operands),
    lambda of_share, operands, g: (*_partitioned(_gradients, of_share, *operands, g), None),
    static=1,
)


def _axes(spec: PartitionSpec, axis: int) -> Axes:
    names = spec[axis] if spec else None
    return names if isinstance(names, tuple) else (names,) * (names is not None)
