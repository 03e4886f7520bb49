"""The calls on which every implementation is compared with its reference."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask import _ops
from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._core.trees import is_float


class Example(NamedTuple):
    """`run` calls `operation`, through its rule if it has one. `reference` is the plain formula.

    `arguments(rng, size)` gives the arrays for both. At size 1 a call takes milliseconds on a CPU.
    A call that is not typical is compared but not benchmarked: it is there for another branch.
    Kernels take few types and shapes, so one is compared only on the calls that list it. Those are
    in half precision, and have a `tolerance` of their own.
    """

    operation: Operation
    name: str
    run: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[[np.random.Generator, int], tuple[Any, ...]]
    differentiable: bool = True
    is_typical: bool = True
    kernels: tuple[str, ...] = ()
    tolerance: float | None = None

    def implementations(self, platform: str, device: Any) -> dict[str, Implementation]:
        """Those that take this call, and that the device can run."""
        return {
            name: each
            for name, each in self.operation.implementations.items()
            if not each.needs or (name in self.kernels and each.needs.is_met_by(platform, device))
        }

    def program(self, implementation: str | None) -> Callable[..., Any]:
        """The results and their gradient in the first argument. `None` gives the reference's."""

        def call(*args: Any) -> Any:
            if implementation is None:
                return self.reference(*args)
            return self.run(*args)

        def program(first: Array, *rest: Any) -> Any:
            with self.operation.using(implementation or "xla"):
                if not self.differentiable:
                    return call(first, *rest)
                results, pullback = jax.vjp(lambda first: call(first, *rest), first)
                # The gradient of half the sum of squares: no cotangent is uniform.
                return results, pullback(jax.tree.map(_as_cotangent, results))

        return program


def _as_cotangent(result: Array) -> Any:
    return result if is_float(result) else np.zeros(result.shape, jax.dtypes.float0)


def all_examples() -> list[Example]:
    """The `EXAMPLES` of every operation's folder."""
    folders = [each.name for each in pkgutil.iter_modules(_ops.__path__) if each.ispkg]
    modules = (importlib.import_module(f"{_ops.__name__}.{name}.examples") for name in folders)
    return [example for module in modules for example in module.EXAMPLES]


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def largest_error(actual: Any, expected: Any) -> float:
    """Over all leaves, as a share of the leaf's largest entry. NaN gives infinity."""

    def error(got: Any, wanted: Any) -> float:
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        share = np.abs(got - wanted).max() / max(np.abs(wanted).max(), float(jnp.finfo("f").tiny))
        return float(np.nan_to_num(share, nan=np.inf))

    return max(jax.tree.leaves(jax.tree.map(error, actual, expected)))
