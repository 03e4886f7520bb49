"""What it takes to run under JAX's own sharding: explicit meshes, `shard_map` and named axes."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmask._core.trees import split_leaves

P = ParamSpec("P")
T = TypeVar("T")
AxisName = Hashable | tuple[Hashable, ...] | None


def psum(tree: T, axis_name: AxisName) -> T:
    """`lax.psum`, or nothing without an axis."""
    return tree if axis_name is None else lax.psum(tree, axis_name)


def vary_alike(*trees: Any) -> tuple[Any, ...]:
    """Inside `shard_map`, mark every array as varying over each axis that any of them does.

    The operands of a `custom_vjp` need this, so that JAX sums the gradient of a shared one over
    the devices. So does the first carry of a loop.
    """
    axes = frozenset().union(*(_varying_axes(leaf) for leaf in jax.tree.leaves(trees)))

    def vary(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, trees)


def _varying_axes(leaf: Any) -> frozenset[Hashable]:
    return jax.typeof(leaf).manual_axis_type.varying


def by_platform(*args: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """Call `cpu` on one CPU device, and `default` on accelerators and on partitioned arrays.

    CPU schedules slice and loop, which the partitioner could serve only by moving the data.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    if any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes):
        return default(*args)
    return lax.platform_dependent(*args, cpu=cpu, default=default)


def on_any_mesh(fn: Callable[P, T]) -> Callable[P, T]:
    """Let the compiler partition `fn` even where the mesh's axes are explicit.

    Explicit axes would have every gather, reshape and contraction name its result's sharding.
    Here only `fn`'s results do: they keep the sharding of the leading axes that they share with
    the first sharded argument.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves = jax.tree.leaves((args, kwargs))
        types = [jax.typeof(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]
        types = [each for each in types if each.sharding.mesh.explicit_axes]
        if not types:
            return fn(*args, **kwargs)
        source = next((each for each in types if any(each.sharding.spec)), types[0])
        mesh = source.sharding.mesh

        def run(out_sharding: Any) -> Any:
            dynamic, rebuild = split_leaves((args, kwargs), lambda x: isinstance(x, jax.Array))

            def of_arrays(*arrays: Any) -> T:
                args, kwargs = rebuild(arrays)
                return fn(*args, **kwargs)

            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(
                    of_arrays, axes=mesh.explicit_axes, out_sharding=out_sharding
                )(*dynamic)

        def like_source(result: jax.ShapeDtypeStruct) -> NamedSharding:
            spec = []
            for size, own, axes in zip(source.shape, result.shape, source.sharding.spec):  # noqa: B905
                if size != own:
                    break
                spec.append(axes)
            return NamedSharding(mesh, PartitionSpec(*spec))

        results = jax.eval_shape(lambda: run(PartitionSpec()))
        return run(jax.tree.map(like_source, results))

    return call
