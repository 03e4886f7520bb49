"""Soft argmin on cost volumes and heat maps."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, in_float64, jitted, jitted_grad, torch_grad

VOLUME = (2, 192, 64, 128)


def costs(shape, dtype=jnp.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def plain(x, axis, *, where=None, window=None, top_k=None, flat=False):
    """`flat` merges the axes around the bins first, which some versions of XLA much prefer."""
    if flat:
        shape = x.shape
        merged = (math.prod(shape[:axis]), shape[axis], -1)
        where = None if where is None else where.reshape(merged)
        result = plain(x.reshape(merged), 1, where=where, window=window, top_k=top_k)
        return result.reshape(shape[:axis] + shape[axis + 1 :])
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if top_k:
        scores, bins = jax.lax.top_k(-jnp.moveaxis(x, axis, -1), top_k)
        return (jax.nn.softmax(scores) * bins).sum(-1)
    bins = jnp.expand_dims(jnp.arange(x.shape[axis]), tuple(set(range(x.ndim)) - {axis}))
    if window:
        where = jnp.abs(bins - x.argmin(axis, keepdims=True)) <= window
    return (jax.nn.softmax(-x, axis, where=where) * bins).sum(axis)


def plain_keypoints(scores):
    batch, channels, height, width = scores.shape
    weights = jax.nn.softmax(scores.reshape(batch, channels, -1))
    grid = np.indices((height, width), np.float32).reshape(2, -1)
    return jnp.stack([(weights * each).sum(-1) for each in grid], -1)


def in_torch(x, axis):
    import torch

    bins = torch.arange(x.shape[axis], dtype=x.dtype, device=x.device)
    bins = bins.reshape([-1 if each == axis else 1 for each in range(x.ndim)])
    return (torch.softmax(-x, axis) * bins).sum(axis)


def squared(fn):
    return lambda *args: (fn(*args) ** 2).sum()


def versions(axis, ndim, **options):
    def bind(fn, **more):
        return lambda x, where=None: fn(x, axis=axis, where=where, **options, **more)

    found = {OURS: bind(jm.soft_argmin), "plain JAX": bind(plain)}
    if ndim > 3:
        found["plain JAX, reshaped"] = bind(plain, flat=True)
    return found


def beside_jax(shape, axis, *, dtype=jnp.float32, masked=False, **options):
    args = [costs(shape, dtype)]
    if masked:
        args.append(np.random.default_rng(1).random(shape) < 0.8)
    found = versions(axis, len(shape), **options)
    return {name: jitted_grad(squared(fn), *args) for name, fn in found.items()}


def beside_torch(shape, axis):
    loss = squared(partial(in_torch, axis=axis))
    return beside_jax(shape, axis) | {
        "PyTorch": torch_grad(loss, costs(shape)),
        "torch.compile": torch_grad(loss, costs(shape), compiled=True),
    }


def keypoints(shape, *, with_kornia=True):
    scores = costs(shape)
    contenders = {
        OURS: jitted_grad(squared(partial(jm.soft_argmax, axis=(2, 3))), scores),
        "plain JAX": jitted_grad(squared(plain_keypoints), scores),
    }
    if with_kornia:
        from kornia.geometry.subpix import spatial_soft_argmax2d

        loss = squared(partial(spatial_soft_argmax2d, normalized_coordinates=False))
        contenders["kornia"] = torch_grad(loss, scores)
        contenders["kornia, compiled"] = torch_grad(loss, scores, compiled=True)
    return contenders


def called(style, shape, axis):
    return {name: style(fn, costs(shape)) for name, fn in versions(axis, len(shape)).items()}


def mapped(fn, x):
    return jitted(jax.vmap(jax.value_and_grad(squared(fn))), np.stack([x] * 8))


def eager_grad(fn, x):
    return eager(jax.value_and_grad(squared(fn)), x)


def row(build, shape, axis, note="", *, wide=True, **options):
    name = f"`soft_argmin`, {shape} over axis {axis}{note and ', '}{note}"
    tolerance = 1e-2 if options.get("dtype") == jnp.bfloat16 else 1e-3
    return Workload(name, partial(build, shape, axis, **options), tolerance, wide)


def keypoint_row(shape, *, wide):
    build = partial(keypoints, shape, with_kornia=not wide)
    return Workload(f"`soft_argmax`, heat maps {shape}", build, wide=wide)


WORKLOADS = [
    row(beside_torch, VOLUME, 1, wide=False),
    row(beside_torch, (16384, 192), 1, wide=False),
    row(beside_jax, VOLUME, 1, "`window=2`", window=2, wide=False),
    keypoint_row((32, 17, 64, 48), wide=False),
    row(beside_jax, (8, 10), 1),
    row(beside_jax, (1, 37, 61, 83), 1),
    row(beside_jax, (2, 192, 256, 320), 1),
    row(beside_jax, (16384, 191), 1),
    row(beside_jax, (65536, 16), 1),
    row(beside_jax, (32, 10007), 1),
    row(beside_jax, (192, 4096), 0),
    row(beside_jax, VOLUME, 1, "masked", masked=True),
    row(beside_jax, VOLUME, 1, "bfloat16", dtype=jnp.bfloat16),
    row(partial(in_float64, beside_jax), (2, 96, 64, 64), 1, "float64"),
    row(beside_jax, VOLUME, 1, "`top_k=2`", top_k=2),
    row(beside_jax, (4096, 192), 1, "`top_k=2`", top_k=2),
    row(beside_jax, (4096, 192), 1, "`top_k=32`", top_k=32),
    row(partial(called, jitted), VOLUME, 1, "value only"),
    row(partial(called, jitted), (16384, 192), 1, "value only"),
    row(partial(called, eager), (64, 48), 1, "eager, value only"),
    row(partial(called, eager_grad), (64, 48), 1, "eager"),
    row(partial(called, mapped), (48, 32, 64), 0, "`vmap` over 8"),
    keypoint_row((8, 17, 61, 45), wide=True),
]
if jax.default_backend() != "cpu":
    WORKLOADS += [
        row(beside_torch, (8, 192, 256, 512), 1, wide=False),
        row(beside_torch, (2**20, 192), 1, wide=False),
        keypoint_row((512, 17, 128, 96), wide=False),
    ]
