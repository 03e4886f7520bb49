"""The pair losses as their definitions read, in float64, with every triplet formed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def batch(samples, features, classes, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, features)).astype(np.float32)
    return x, 7 * rng.integers(classes, size=samples) - 20


def distances(x, metric):
    if metric == "cosine":
        x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
        return 1 - x @ x.T
    differences = x[:, None] - x[None]
    if metric == "manhattan":
        return (differences * jnp.sign(differences)).sum(-1)
    squares = (differences**2).sum(-1)
    if metric == "sqeuclidean":
        return squares
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def pair_masks(labels, where):
    valid = where[:, None] & where[None] & ~jnp.eye(len(labels), dtype=bool)
    same = labels[:, None] == labels[None]
    return valid & same, valid & ~same


def nonzero_mean(terms, valid):
    active = valid & (terms > 0)
    return jnp.where(active, terms, 0).sum() / jnp.maximum(active.sum(), 1), active.sum()


def in_float64(loss):
    """`((loss, count), gradient)`, for the same float32 input that the library gets."""
    step = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnames="metric")

    @functools.wraps(loss)
    def call(x, labels, where=None, **options):
        where = np.ones(len(x), bool) if where is None else where
        with jax.enable_x64():
            return jax.device_get(step(np.asarray(x, np.float64), labels, where, **options))

    return call


@in_float64
def triplet(x, labels, where, margin=0.2, metric="euclidean"):
    d, (positive, negative) = distances(x, metric), pair_masks(labels, where)
    return nonzero_mean(
        d[:, :, None] - d[:, None] + margin, positive[:, :, None] & negative[:, None]
    )


@in_float64
def contrastive(x, labels, where, pos_margin=0.0, neg_margin=1.0, metric="euclidean"):
    d, (positive, negative) = distances(x, metric), pair_masks(labels, where)
    pull, pulled = nonzero_mean(d - pos_margin, positive)
    push, pushed = nonzero_mean(neg_margin - d, negative)
    return pull + push, pulled + pushed
