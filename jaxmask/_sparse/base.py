"""What the two kinds of sparse matrix share: the product, conversion to an array, and scaling."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NoReturn,
    Self,
    TypeGuard,
    TypeVar,
    get_args,
    overload,
)

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike, check_choice
from jaxmask._core.entry import from_host, jitted
from jaxmask._core.precision import nan_unless
from jaxmask._ops.block_matmul import product, shares
from jaxmask._ops.block_matmul.tiling import Blocks, Layout

if TYPE_CHECKING:
    from jaxmask._sparse.matrix import BlockSparse

Implementation = Literal["xla", "mosaic_gpu", "mosaic_tpu"]
Function = TypeVar("Function", bound=Callable[..., Any])


class SparseMatrix(abc.ABC):
    """A pytree of stored blocks. Its leaves may have leading axes, which count stacked layers."""

    # NumPy then leaves `array @ w` to `__rmatmul__`.
    __array_ufunc__ = None

    @property
    @abc.abstractmethod
    def _stacks(self) -> Blocks:
        """The float leaves, each of shape `(*layers, count, height, width)`."""

    @property
    @abc.abstractmethod
    def _matrix_shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def _with_stacks(self, stacks: Any) -> Self:
        """The same pattern around other leaves."""

    @abc.abstractmethod
    def _check(self) -> None:
        """A pytree can hold anything, so every computation first checks its leaves."""

    @abc.abstractmethod
    def _layout(self) -> tuple[Layout, Array | None]:
        """One layer's pattern as the product reads it, and whether it is valid, if that is data."""

    @abc.abstractmethod
    def _transposed(self) -> Self:
        """One layer's transpose."""

    def _combined(self, operation: str, other: SparseMatrix, precision: Any = None) -> Any:
        """`self + other` or `self @ other`, for one layer."""
        raise TypeError(
            f"The pattern of {self} {operation} {other} decides its size, so both patterns must "
            "be static. Call `to_static()` outside `jax.jit`, or `todense()` on one of the two."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrix's rows and columns, after the axes of stacked layers if there are any."""
        # optax and Flax put labels, shardings and `None` in place of the arrays.
        return *getattr(self._stacks[0], "shape", ())[:-3], *self._matrix_shape

    @property
    def ndim(self) -> int:
        """Two, and one more for each axis of stacked layers."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored entries."""
        return self._stacks[0].dtype

    def astype(self, dtype: DTypeLike) -> Self:
        """The same matrix in another float type."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"`dtype` must be a float type, got {jnp.dtype(dtype)}.")
        return self._map(lambda stack: stack.astype(dtype))

    def todense(self) -> Array:
        """The whole matrix, zeros and all."""
        return _to_dense(self)

    @property
    def T(self) -> Self:
        """The transposed matrix. Stacked layers are transposed one by one."""
        return _transpose(self)

    def _map(self, fn: Callable[[Array], Array]) -> Self:
        return self._with_stacks(map(fn, self._stacks))

    def _scaled(self, by: Callable[[Any, Any], Array], scalar: Any) -> Self:
        if np.ndim(scalar):
            raise TypeError(
                f"{self} can be scaled by a scalar only, got shape {np.shape(scalar)}. "
                "For the matrix product use `@`; for the product entry by entry, `todense()`."
            )
        return self._map(lambda stack: by(jnp.asarray(stack), scalar))

    def __mul__(self, scalar: ArrayLike) -> Self:
        return self._scaled(jnp.multiply, scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> Self:
        return self._scaled(jnp.divide, scalar)

    def __neg__(self) -> Self:
        return self._map(operator.neg)

    @overload
    def __add__(self, other: BlockSparse) -> BlockSparse: ...
    @overload
    def __add__(self, other: ArrayLike) -> Array: ...
    def __add__(self, other: Any) -> Any:
        return _add(self, other)

    __radd__ = __add__

    @overload
    def __sub__(self, other: BlockSparse) -> BlockSparse: ...
    @overload
    def __sub__(self, other: ArrayLike) -> Array: ...
    def __sub__(self, other: Any) -> Any:
        # The negative of an unsigned or boolean array would not do, nor would zeros with a sign.
        return self + -other if is_sparse(other) else 0 - (-self + other)

    def __rsub__(self, other: ArrayLike) -> Array:
        return -self + other

    @overload
    def __matmul__(self, other: BlockSparse) -> BlockSparse: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> Array: ...
    def __matmul__(self, other: Any) -> Any:
        return sparse_matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return sparse_matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self} is not an array. Multiply with `@`, call `todense()`, or wrap code that "
            "expects an array in `sparsify`."
        )

    def _held(self) -> str:
        """The start of a `repr`: what the leaves hold, and how many layers."""
        first, layers = self._stacks[0], self.shape[:-2]
        held = str(getattr(first, "dtype", type(first).__name__))
        return f"{held}, {'×'.join(map(str, layers))} layers" if layers else held


def is_sparse(node: Any) -> TypeGuard[SparseMatrix]:
    """Whether `node` is a sparse matrix. As `is_leaf`, it keeps `jax.tree.map` from entering one.

    Examples:
        >>> params = {"b": jnp.ones(2), "w": jm.prune(jnp.eye(2), 1, 0.5)}
        >>> jax.tree.map(jm.is_sparse, params, is_leaf=jm.is_sparse)
        {'b': False, 'w': True}
    """
    return isinstance(node, SparseMatrix)


def as_operand(name: str, value: Any) -> Any:
    return unwrapped(value) if is_sparse(value) else from_host(name, value)


def unwrapped(w: Any) -> Any:
    """The matrix of plain arrays. NNX keeps each leaf in a variable."""
    if isinstance(w._stacks[0], Array):
        return w
    leaves, static = w.tree_flatten()
    return w.tree_unflatten(static, [(jax.tree.leaves(leaf) or [leaf])[0] for leaf in leaves])


def each_layer(fn: Function, ndim: int) -> Function:
    """`fn` of matrices, made to take stacks of them with `ndim` axes."""
    return fn if ndim <= 2 else jax.vmap(each_layer(fn, ndim - 1))


def check_implementation(implementation: Any) -> None:
    if implementation is not None:
        check_choice("implementation", implementation, get_args(Implementation))


@overload
def sparse_matmul(  # pyright: ignore[reportOverlappingOverload]
    a: BlockSparse,
    b: BlockSparse,
    *,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> BlockSparse: ...
@overload
def sparse_matmul(
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Array: ...
def sparse_matmul(
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Any:
    """`a @ b`, where one operand is sparse and the other dense, or both are `BlockSparse`.

    Shapes, dtypes and precision follow `jnp.matmul`. The gradient of a sparse operand is computed
    for its stored blocks alone. Where a dense product would be faster, that is what runs.

    Args:
        a: A sparse matrix, or an array of shape `(..., rows of b)`.
        b: A sparse matrix, or an array of shape `(columns of a,)` or `(..., columns of a, n)`.
        precision: As in `jnp.matmul`.
        implementation: `None` is plain XLA, scheduled for the platform, and `"xla"` is the
            schedule of an accelerator. `"mosaic_gpu"` and `"mosaic_tpu"` are Pallas kernels for
            Hopper and for TPUs, which have been interpreted and lowered but not run on hardware.

    Examples:
        >>> w = jm.BlockSparse.from_dense(jnp.eye(5), jm.BlockPattern.banded((5, 5), (2, 2)))
        >>> print(jm.sparse_matmul(jnp.arange(5.0), w, precision="highest"))
        [0. 1. 2. 3. 4.]
    """
    w = a if is_sparse(a) else b
    if not is_sparse(w):
        raise TypeError("`a` or `b` must be a sparse matrix, got none. Use `jnp.matmul`.")
    # Inside `jitted`, explicit axes have become automatic, and no longer show in the types.
    may_be_split = shares.may_be_split(unwrapped(w)._stacks)
    return _matmul(a, b, precision, implementation, may_be_split)


@jitted("precision", "implementation", "may_be_split", a=as_operand, b=as_operand)
def _matmul(a: Any, b: Any, precision: Any, implementation: Any, may_be_split: bool) -> Any:
    check_implementation(implementation)
    for w in filter(is_sparse, (a, b)):
        w._check()
        if w.ndim > 2:
            raise ValueError(f"{w} holds stacked matrices. Use `jax.vmap` or `lax.scan`.")
    left, right = np.shape(a), np.shape(b)
    if not left or not right or left[-1] != right[-2:][0]:
        raise ValueError(
            f"`a` has shape {left} and `b` has shape {right}, but the last axis of `a` must match "
            "the rows of `b`. Transpose one of them, or swap the two."
        )
    on_left = is_sparse(a)
    if on_left and is_sparse(b):
        return a._combined("@", b, precision)
    w, x = (a, jnp.asarray(b)) if on_left else (b, jnp.asarray(a))
    dtype, flip = jnp.result_type(x, *w._stacks), on_left and x.ndim > 1
    layout, is_valid = w._layout()
    y = product(
        (x.mT if flip else x).astype(dtype),
        tuple(stack.astype(dtype) for stack in w._stacks),
        layout,
        transposed=on_left,
        precision=precision,
        implementation=implementation,
        may_be_split=may_be_split,
    )
    return nan_unless(is_valid, y.mT if flip else y)


@jitted(w=as_operand)
def _to_dense(w: SparseMatrix) -> Array:
    def of_layer(w: SparseMatrix) -> Array:
        layout, is_valid = w._layout()
        return nan_unless(is_valid, layout.dense(w._stacks))

    w._check()
    return each_layer(of_layer, w.ndim)(w)


@jitted(w=as_operand)
def _transpose(w: Any) -> Any:
    w._check()
    return each_layer(type(w)._transposed, w.ndim)(w)


@jitted(w=as_operand, other=as_operand)
def _add(w: SparseMatrix, other: Any) -> Any:
    if not is_sparse(other):
        return w.todense() + other
    if w.shape != other.shape:
        raise ValueError(f"Sparse matrices of shapes {w.shape} and {other.shape} cannot be added.")
    w._check()
    other._check()
    return each_layer(lambda w, other: w._combined("+", other), w.ndim)(w, other)
