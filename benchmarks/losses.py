"""The pair losses, cross-entropy, `masked_loss` and `accumulate`."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, jitted, jitted_grad, torch_grad

MARGIN = 0.2
IGNORED = -100
# Random unit vectors lie about 1.41 apart, so about half the negatives are within this.
NEG_MARGIN = 1.4


def labelled_batch(samples, features, classes, *, skewed=False, spread=None, dtype=np.float32):
    """Unit vectors. With `spread`, each class is a cluster that wide, as late in training."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, classes + 1) if skewed else np.ones(classes)
    labels = rng.choice(classes, samples, p=shares / shares.sum())
    x = rng.normal(size=(samples, features))
    if spread is not None:
        x = spread * x + rng.normal(size=(classes, features))[labels]
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(dtype), labels


def tokens(count, classes, dtype=np.float32):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(count) < 1 / 3, IGNORED, rng.integers(classes, size=count))
    return rng.standard_normal((count, classes), np.float32).astype(dtype), labels


def plain_pairs(x, labels, xp=jnp):
    """Distances by the Gram formula, and the positive and negative pairs, in JAX or torch."""
    norms = (x * x).sum(1)
    squares = norms[:, None] + norms[None] - 2 * x @ x.T
    places = xp.cumsum(xp.ones_like(labels), 0)
    same = labels[:, None] == labels[None]
    return xp.sqrt(squares.clip(min=1e-12)), same & (places[:, None] != places[None]), ~same


def plain_nonzero_mean(terms, valid, xp):
    active = valid & (terms > 0)
    return xp.where(active, terms, 0).sum() / active.sum().clip(min=1)


def plain_triplet(x, labels, xp=jnp):
    d, positive, negative = plain_pairs(x, labels, xp)
    valid = positive[:, :, None] & negative[:, None]
    return plain_nonzero_mean(d[:, :, None] - d[:, None] + MARGIN, valid, xp)


def plain_contrastive(x, labels, xp=jnp):
    d, positive, negative = plain_pairs(x, labels, xp)
    return plain_nonzero_mean(d, positive, xp) + plain_nonzero_mean(NEG_MARGIN - d, negative, xp)


def plain_cross_entropy(logits, labels):
    kept = labels != IGNORED
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(kept, labels, 0))
    return jnp.where(kept, losses, 0).sum() / kept.sum()


def plain_huber(prediction, target, where):
    losses = optax.huber_loss(prediction, jnp.where(where, target, 0))
    return jnp.where(where, losses, 0).sum() / where.sum()


masked_huber = jm.masked_loss(optax.huber_loss)


def our_huber(prediction, target, where):
    return masked_huber(prediction, target, where=where)


our_contrastive = functools.partial(jm.contrastive_loss, neg_margin=NEG_MARGIN)


def triplets(batch):
    import torch
    from pytorch_metric_learning import distances, losses

    distance = distances.LpDistance(normalize_embeddings=False)
    library = losses.TripletMarginLoss(MARGIN, distance=distance)
    contenders = {
        OURS: jitted_grad(jm.triplet_loss, *batch),
        "pytorch-metric-learning": torch_grad(library, *batch),
    }
    # On a CPU the cube takes seconds to minutes, and is no faster than the library.
    if jax.default_backend() != "cpu":
        in_torch = functools.partial(plain_triplet, xp=torch)
        contenders["plain JAX"] = jitted_grad(plain_triplet, *batch)
        contenders["PyTorch"] = torch_grad(in_torch, *batch)
        contenders["torch.compile"] = torch_grad(in_torch, *batch, compiled=True)
    return contenders


def contrastive(batch):
    import torch
    from pytorch_metric_learning import distances, losses

    distance = distances.LpDistance(normalize_embeddings=False)
    library = losses.ContrastiveLoss(neg_margin=NEG_MARGIN, distance=distance)
    in_torch = functools.partial(plain_contrastive, xp=torch)
    return {
        OURS: jitted_grad(our_contrastive, *batch),
        "plain JAX": jitted_grad(plain_contrastive, *batch),
        "pytorch-metric-learning": torch_grad(library, *batch),
        "torch.compile": torch_grad(in_torch, *batch, compiled=True),
    }


def cross_entropy(batch):
    import torch

    return {
        OURS: jitted_grad(jm.cross_entropy, *batch),
        "optax": jitted_grad(plain_cross_entropy, *batch),
        "PyTorch": torch_grad(torch.nn.functional.cross_entropy, *batch),
        "torch.compile": torch_grad(torch.nn.functional.cross_entropy, *batch, compiled=True),
    }


def regression(*shape):
    rng = np.random.default_rng(0)
    return *rng.standard_normal((2, *shape), np.float32), rng.random(shape) < 0.7


def accumulation(size, every=4):
    """One window of AdamW. With equal counts, `optax.MultiSteps` gives the same updates."""
    params, gradient, _ = regression(size)

    def contender(optimizer, **extra):
        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, gradient, params):
            return optimizer.update(gradient, state, params, **extra)

        def window(gradient, params):
            state = optimizer.init(params)
            for _ in range(every):
                updates, state = step(state, gradient, params)
            return updates

        return eager(window, gradient, params)

    return {
        OURS: contender(jm.accumulate(optax.adamw(1e-3), every), count=8.0),
        "optax.MultiSteps": contender(optax.MultiSteps(optax.adamw(1e-3), every)),
    }


STYLES = {
    "grad": jitted_grad,
    "value only": jitted,
    "eager value": eager,
    "eager grad": lambda loss, *args: eager(jax.value_and_grad(loss), *args),
    "vmap of 8": lambda loss, *args: jitted(
        jax.vmap(jax.value_and_grad(loss)), *(np.stack([each] * 8) for each in args)
    ),
}
LOSSES = {
    "triplet_loss": (jm.triplet_loss, plain_triplet, labelled_batch),
    "contrastive_loss": (our_contrastive, plain_contrastive, labelled_batch),
    "cross_entropy": (jm.cross_entropy, plain_cross_entropy, tokens),
    "masked_loss": (our_huber, plain_huber, regression),
}


def wide(name, *sizes, style="grad", **options):
    """A row of the sweep, beside plain JAX that also computes half precision in float32."""
    ours, plain, data = LOSSES[name]

    def widened(x, *rest):
        return plain(x.astype(jnp.promote_types(x.dtype, jnp.float32)), *rest)

    def build():
        batch = data(*sizes, **options)
        precision = jax.enable_x64(batch[0].dtype == np.float64)
        make = precision(STYLES[style])
        contenders = {OURS: make(ours, *batch), "plain JAX": make(widened, *batch)}
        return {peer: replace(each, run=precision(each.run)) for peer, each in contenders.items()}

    notes = [
        np.dtype(value).name if option == "dtype" else f"{option}={value}"
        for option, value in options.items()
    ]
    shape = " × ".join(map(str, sizes[:2])) + "".join(f", {each} classes" for each in sizes[2:])
    title = ", ".join([f"`{name}`", shape, *notes, style])
    return Workload(title, build, tolerance=1e-2, wide=True)


def row(name, contenders, data, *sizes, **options):
    return Workload(name, lambda: contenders(data(*sizes, **options)))


WORKLOADS = [
    row("`triplet_loss`, 1024 × 128, 256 classes", triplets, labelled_batch, 1024, 128, 256),
    row("`triplet_loss`, 1024 × 128, 10 classes", triplets, labelled_batch, 1024, 128, 10),
    row("`contrastive_loss`, 1024 × 128", contrastive, labelled_batch, 1024, 128, 256),
    row("`cross_entropy`, 512 × 8192, a third ignored", cross_entropy, tokens, 512, 8192),
    wide("triplet_loss", 16, 8, 4),
    wide("triplet_loss", 64, 128, 16),
    wide("triplet_loss", 255, 33, 30, skewed=True),
    wide("triplet_loss", 256, 128, 2, spread=0.7),
    wide("triplet_loss", 128, 64, 10, dtype=jnp.bfloat16),
    wide("triplet_loss", 128, 64, 10, dtype=np.float64),
    wide("triplet_loss", 64, 32, 8, style="vmap of 8"),
    wide("triplet_loss", 128, 64, 10, style="eager grad"),
    wide("contrastive_loss", 32, 64, 8),
    wide("contrastive_loss", 255, 33, 30, skewed=True),
    wide("contrastive_loss", 1000, 128, 10, spread=0.1),
    wide("contrastive_loss", 3001, 128, 100),
    wide("contrastive_loss", 512, 128, 100, dtype=jnp.bfloat16),
    wide("contrastive_loss", 512, 128, 100, dtype=np.float64),
    wide("contrastive_loss", 128, 64, 10, style="vmap of 8"),
    wide("contrastive_loss", 128, 64, 10, style="eager value"),
    wide("cross_entropy", 32, 10),
    wide("cross_entropy", 65536, 10),
    wide("cross_entropy", 4096, 100),
    wide("cross_entropy", 835, 50257),
    wide("cross_entropy", 512, 8192, dtype=jnp.bfloat16),
    wide("cross_entropy", 256, 1000, dtype=np.float64),
    wide("cross_entropy", 512, 8192, style="value only"),
    wide("cross_entropy", 256, 1000, style="eager grad"),
    wide("cross_entropy", 256, 1000, style="vmap of 8"),
    wide("masked_loss", 32, 10),
    wide("masked_loss", 1024, 1024),
    wide("masked_loss", 255, 33, style="eager value"),
    Workload("`accumulate`, AdamW, 2^20 parameters", lambda: accumulation(2**20), wide=True),
]
if jax.default_backend() != "cpu":
    WORKLOADS += [
        row("`contrastive_loss`, 16384 × 128", contrastive, labelled_batch, 16384, 128, 4096),
        row("`cross_entropy`, 8192 × 32768, a third ignored", cross_entropy, tokens, 8192, 32768),
    ]
