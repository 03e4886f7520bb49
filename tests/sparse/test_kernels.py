"""The Pallas kernels, interpreted with race detection, and lowered for their platforms."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call as gpu_interpreter
from jax._src.pallas.mosaic_gpu.interpret import params as gpu_params
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxmask as jm
from jaxmask._core.dispatch import as_if_on
from jaxmask._ops.block_matmul import MULTIPLY, mosaic_tpu
from tests.helpers import assert_close
from tests.sparse.reference import dense, with_indices

PLATFORMS = {"mosaic_gpu": "cuda", "mosaic_tpu": "tpu"}
kernels = pytest.mark.parametrize("kernel", PLATFORMS)
# An empty row, an empty column, and a column that is longer than the pipeline.
MASK = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 0]], bool)


@contextlib.contextmanager
def interpreted(kernel):
    """Run one kernel. A race raises, as JAX's own interpreters do from 0.12."""
    if kernel == "mosaic_gpu":
        if jax.__version_info__ < (0, 12):
            pytest.skip("This JAX compiles a transposed `wgmma` operand, but cannot interpret one.")
        mode = gpu_params.force_gpu_interpret_mode(gpu_params.InterpretGPUParams(detect_races=True))
        races = gpu_interpreter.get_races
    else:
        params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
        mode, races = pltpu.force_tpu_interpret_mode(params), lambda: tpu_interpreter.races
    with mode, as_if_on(PLATFORMS[kernel]):
        yield
    if races().races_found:
        raise RuntimeError("RACE DETECTED")


def integers(*shape, dtype=jnp.bfloat16):
    """Sums of their products are exact in float32, so the results are rounded once and must tie."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def matrix(block_shape=128, traced=False, dtype=jnp.bfloat16, shape=None):
    pattern = jm.BlockPattern.from_block_mask(MASK, block_shape, shape=shape)
    w = jm.BlockSparse.from_dense(integers(*pattern.shape, dtype=dtype), pattern)
    return jax.tree.map(lambda leaf: leaf[::-1], w.to_dynamic()) if traced else w


def product(kernel, x, w):
    """The interpreters have side effects, which the public function's primitive does not carry."""
    run = MULTIPLY.implementations[kernel].run
    return run(x, w._stacks, layout=w._layout()[0], transposed=False, precision=None)


def check(kernel, w, batch):
    x, g = (integers(batch, size, dtype=w.dtype) for size in w.shape)
    programs = (
        lambda w: product(kernel, x, w),
        lambda w: jax.vjp(lambda x: product(kernel, x, w), x)[1](g)[0],
        lambda w: with_indices(jax.vjp(lambda w: product(kernel, x, w), w)[1](g)[0], w).todense(),
    )
    a, b = x.astype(float), g.astype(float)
    expected = a @ dense(w), b @ dense(w).T, a.T @ b * w.pattern.to_mask()
    for program, exact in zip(programs, expected, strict=True):
        with interpreted(kernel):
            assert_close(jax.jit(program)(w), exact.astype(w.dtype), 0)


@kernels
def test_the_value_and_both_gradients(kernel):
    check(kernel, matrix(traced=True), 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "options", "batch"),
    [
        ("mosaic_gpu", {"block_shape": (192, 64), "dtype": jnp.float16}, 200),
        ("mosaic_gpu", {"block_shape": (64, 256), "shape": (180, 740)}, 64),
        ("mosaic_tpu", {"block_shape": (128, 256), "dtype": jnp.float32}, 1030),
        ("mosaic_tpu", {"shape": (370, 380)}, 16),
    ],
    ids=str,
)
def test_other_blocks_and_batches(kernel, options, batch):
    check(kernel, matrix(**options), batch)


@pytest.mark.slow
def test_the_interpreter_sees_a_race(monkeypatch):
    semantics = pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"))
    monkeypatch.setattr(mosaic_tpu, "_PARAMS", semantics)
    w = jm.BlockSparse.from_dense(
        np.ones((256, 128)), jm.BlockPattern.banded((256, 128), 128, lower=1)
    )
    with pytest.raises(RuntimeError, match="RACE DETECTED"), interpreted("mosaic_tpu"):
        product("mosaic_tpu", jnp.ones((3, 256)), w).block_until_ready()
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.slow
def test_second_and_forward_derivatives(monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))
    w, x = matrix(dtype=jnp.float32), integers(3, 384, dtype=jnp.float32)

    def curvature(implementation):
        def loss(x, w):
            return jnp.sum(jm.sparse_matmul(w, x.T, implementation=implementation) ** 2)

        return jax.jit(lambda *at: jax.jvp(jax.grad(loss, (0, 1)), at, at)[1])(x, w)

    expected = curvature(None)
    with as_if_on("tpu"):
        assert_close(curvature("mosaic_tpu"), expected, 1e-6)


def training_step(kernel):
    def loss(x, w):
        return jnp.sum(jax.vmap(jm.sparsify(jnp.dot, implementation=kernel), (0, None))(x, w) ** 2)

    return jax.value_and_grad(loss, (0, 1), allow_int=True)


@kernels
@pytest.mark.parametrize("traced", [False, True])
def test_lowering_for_its_platform_needs_no_device(kernel, traced):
    staged = jax.jit(training_step(kernel)).trace(integers(300, 384), matrix(traced=traced))
    text = staged.lower(lowering_platforms=(PLATFORMS[kernel],)).as_text()
    assert text.count("@mosaic_gpu" if kernel == "mosaic_gpu" else "@tpu_custom_call") == 3


@kernels
def test_what_a_kernel_does_not_take(kernel):
    def lower(x, w):
        program = jax.jit(functools.partial(jm.sparse_matmul, implementation=kernel))
        return program.trace(x, w).lower(lowering_platforms=("cpu",))

    with pytest.raises(ValueError, match=r"needs a (Hopper GPU|TPU).* is for cpu"):
        lower(integers(4, 384), matrix())
    with pytest.raises(TypeError, match=r"takes bfloat16 or float\d+, got complex64"):
        lower(integers(4, 384, dtype=jnp.complex64), matrix())
    with pytest.raises(ValueError, match=r"multiples of (64|128), up to 512, got 32×32"):
        lower(integers(4, 96), matrix(32))


@kernels
def test_no_rows_and_no_blocks(kernel):
    assert jm.sparse_matmul(integers(0, 384), matrix(), implementation=kernel).shape == (0, 384)
    nothing = jm.prune(matrix(), None, 0)
    assert not jm.sparse_matmul(integers(2, 384), nothing, implementation=kernel).any()
