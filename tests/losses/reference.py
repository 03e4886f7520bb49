"""The pair losses as their definitions read, in float64, with every triplet formed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def batch(samples, features, classes, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, features)).astype(np.float32)
    return x, 7 * rng.integers(classes, size=samples) - 20


def distances(x, metric, y=None):
    y = x if y is None else y
    if metric == "cosine":
        x, y = (each / jnp.linalg.norm(each, axis=1, keepdims=True) for each in (x, y))
        return 1 - x @ y.T
    differences = x[:, None] - y[None]
    if metric == "manhattan":
        return (differences * jnp.sign(differences)).sum(-1)
    squares = (differences**2).sum(-1)
    if metric == "sqeuclidean":
        return squares
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def pair_masks(labels, where, reference_labels=None, reference_where=None):
    if reference_labels is None:
        valid = where[:, None] & where[None] & ~jnp.eye(len(labels), dtype=bool)
        same = labels[:, None] == labels[None]
    else:
        valid = where[:, None] & reference_where[None]
        same = labels[:, None] == reference_labels[None]
    return valid & same, valid & ~same


def nonzero_mean(terms, valid):
    active = valid & (terms > 0)
    return jnp.where(active, terms, 0).sum() / jnp.maximum(active.sum(), 1), active.sum()


def in_float64(formula, default_metric="euclidean"):
    """`((loss, count), gradient)`, for the same float32 input that the library gets.

    With references, the gradient is that of the anchors and that of the references.
    """

    def loss(sets, masks, metric, **options):
        return formula(distances(sets[0], metric, sets[-1]), *pair_masks(*masks), **options)

    step = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnames=("metric", "mining"))

    def call(x, labels, where=None, *, references=None, metric=default_metric, **options):
        sets = [np.asarray(each, np.float64) for each in (x, references) if each is not None]
        masks = [labels, np.ones(len(x), bool) if where is None else where]
        if references is not None:
            all_kept = np.ones(len(references), bool)
            masks += [options.pop("reference_labels"), options.pop("reference_where", all_kept)]
        with jax.enable_x64():
            result, gradients = jax.device_get(step(sets, masks, metric, **options))
        return result, gradients[0] if references is None else tuple(gradients)

    return call


@in_float64
def triplet(d, positive, negative, margin=0.2, mining="all"):
    if mining == "batch_hard":
        columns = jnp.arange(d.shape[1])
        positive &= columns == jnp.where(positive, d, -1).argmax(1, keepdims=True)
        negative &= columns == jnp.where(negative, d, jnp.inf).argmin(1, keepdims=True)
    gaps, valid = d[:, :, None] - d[:, None], positive[:, :, None] & negative[:, None]
    return nonzero_mean(
        gaps + margin, valid & {"semihard": gaps < 0, "hard": gaps >= 0}.get(mining, True)
    )


@in_float64
def contrastive(d, positive, negative, pos_margin=0.0, neg_margin=1.0):
    pull, pulled = nonzero_mean(d - pos_margin, positive)
    push, pushed = nonzero_mean(neg_margin - d, negative)
    return pull + push, pulled + pushed


@functools.partial(in_float64, default_metric="cosine")
def info_nce(d, positive, negative, temperature=0.1):
    log_p = jax.nn.log_softmax(jnp.where(positive | negative, -d / temperature, -1e300))
    terms = -jnp.where(positive, log_p, 0).sum(1) / jnp.maximum(positive.sum(1), 1)
    count = positive.any(1).sum()
    return terms.sum() / jnp.maximum(count, 1), count
