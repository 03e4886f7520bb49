"""The triplet, contrastive and InfoNCE losses."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, jitted, jitted_grad, torch_grad

MARGIN = 0.2
# Random unit vectors lie about 1.41 apart, so about half the negatives are within this.
NEG_MARGIN = 1.4
TEMPERATURE = 0.1


def labelled_batch(samples, features, classes, *, uneven=False, spread=None, offset=0, dtype="f4"):
    """Unit vectors in equal classes, or in `uneven` ones of which the k-th has a share of 1 / k.

    With `spread`, each class is a cluster that wide, as late in training. With `offset`, one
    feature dominates, as in a language model's hidden states.
    """
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, classes + 1)
    labels = rng.permutation(samples) % classes
    if uneven:
        labels = rng.choice(classes, samples, p=shares / shares.sum())
    x = rng.normal(size=(samples, features))
    if spread is not None:
        x = spread * x + rng.normal(size=(classes, features))[labels]
    x[:, 0] += offset
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(dtype), labels


def positives_of(labels):
    """A row of indices for each anchor, padded with -1. The peers get it from the host for free."""
    same = (labels[:, None] == labels[None]) & ~np.eye(len(labels), dtype=bool)
    table = np.argsort(~same, 1, stable=True)[:, : same.sum(1).max()]
    return np.where(np.take_along_axis(same, table, 1), table, -1)


def plain_pairs(x, labels, xp=jnp, metric="euclidean"):
    """Distances by the Gram formula, and the positive and negative pairs, in JAX or torch."""
    norms = (x * x).sum(1)
    if metric == "cosine":
        x = x / xp.sqrt(norms)[:, None]
        distances = 1 - x @ x.T
    else:
        distances = xp.sqrt((norms[:, None] + norms[None] - 2 * x @ x.T).clip(min=1e-12))
    places = xp.cumsum(xp.ones_like(labels), 0) if xp is not jnp else jnp.arange(len(x))
    same = labels[:, None] == labels[None]
    return distances, same & (places[:, None] != places[None]), ~same


def plain_nonzero_mean(terms, valid, xp=jnp):
    active = valid & (terms > 0)
    return xp.where(active, terms, 0).sum() / active.sum().clip(min=1)


def to_gathered(x, others):
    return jnp.sqrt(jnp.square(x[:, None] - x[others]).sum(-1).clip(min=1e-12))


def gathered_triplet(x, labels, positives, mining="all"):
    """Each anchor's positives against its negatives. Few are faster measured and taken singly."""
    d, _, negative = plain_pairs(x, labels)
    few = positives.shape[1] <= 8
    to_positives = to_gathered(x, positives) if few else jnp.take_along_axis(d, positives, 1)
    to_positives = jnp.where(positives < 0, -jnp.inf, to_positives)
    to_negatives = jnp.where(negative, d, jnp.inf)

    def hinges(gaps):
        terms = jax.nn.relu(gaps + MARGIN)
        return jnp.where(gaps < 0, terms, 0) if mining == "semihard" else terms

    if few:
        terms = [hinges(each[:, None] - to_negatives) for each in to_positives.T]
    else:
        terms = [hinges(to_positives[:, :, None] - to_negatives[:, None])]
    return sum(terms).sum() / sum((each > 0).astype(x.dtype) for each in terms).sum().clip(min=1)


def plain_batch_hard(x, labels):
    d, positive, negative = plain_pairs(jax.lax.stop_gradient(x), labels)
    picks = jnp.where(positive, d, -1).argmax(1), jnp.where(negative, d, jnp.inf).argmin(1)
    to_positive, to_negative = to_gathered(x, jnp.stack(picks, 1)).T
    return plain_nonzero_mean(to_positive - to_negative + MARGIN, positive.any(1))


def plain_contrastive(x, labels, xp=jnp, metric="euclidean", neg_margin=NEG_MARGIN):
    d, positive, negative = plain_pairs(x, labels, xp, metric)
    return plain_nonzero_mean(d, positive, xp) + plain_nonzero_mean(neg_margin - d, negative, xp)


def plain_info_nce(x, labels, slab=None):
    """The positives' mean logit comes from class sums, so only a log-sum-exp sees all pairs.

    With `slab`, it takes so many anchors at a time, and again in the backward pass.
    """
    x, places = x / jnp.linalg.norm(x, axis=1, keepdims=True), jnp.arange(len(x))
    count = jnp.bincount(labels, length=len(x))[labels] - 1
    positives = jax.ops.segment_sum(x, labels, len(x))[labels] - x

    def log_total(row):
        anchor, place = row
        return jax.nn.logsumexp(jnp.where(places == place, -jnp.inf, x @ (anchor / TEMPERATURE)))

    if slab is None:
        log_totals = jax.vmap(log_total)((x, places))
    else:
        log_totals = jax.lax.map(jax.checkpoint(log_total), (x, places), batch_size=slab)
    terms = log_totals - (x * positives).sum(1) / TEMPERATURE / count.clip(min=1)
    return jnp.where(count > 0, terms, 0).sum() / (count > 0).sum()


def torch_info_nce(x, labels):
    import torch

    d, positive, negative = plain_pairs(x, labels, torch, "cosine")
    log_p = torch.where(positive | negative, -d / TEMPERATURE, -torch.inf).log_softmax(1)
    return -(torch.where(positive, log_p, 0).sum(1) / positive.sum(1)).mean()


def plain_bank(x, labels, bank, bank_labels):
    x, bank = (each / jnp.linalg.norm(each, axis=1, keepdims=True) for each in (x, bank))
    logits, positive = (x / TEMPERATURE) @ bank.T, labels[:, None] == bank_labels[None]
    mean_logits = jnp.where(positive, logits, 0).sum(1) / positive.sum(1)
    return (jax.nn.logsumexp(logits, 1) - mean_logits).mean()


def our_bank(x, labels, bank, bank_labels):
    return jm.info_nce_loss(x, labels, references=bank, reference_labels=bank_labels)


our_contrastive = functools.partial(jm.contrastive_loss, neg_margin=NEG_MARGIN)


def triplets(batch, mining="all"):
    from pytorch_metric_learning import distances, losses, miners

    distance = distances.LpDistance(normalize_embeddings=False)
    loss = losses.TripletMarginLoss(MARGIN, distance=distance)
    if mining == "batch_hard":
        miner = miners.BatchHardMiner(distance=distance)
        plain = jitted_grad(plain_batch_hard, *batch)
    else:
        miner = mining == "semihard" and miners.TripletMarginMiner(
            MARGIN, mining, distance=distance
        )
        gathered = functools.partial(gathered_triplet, mining=mining)
        plain = jitted_grad(gathered, *batch, positives_of(batch[1]))

    def library(x, labels):
        return loss(x, labels, miner(x, labels) if miner else None)

    return {
        OURS: jitted_grad(functools.partial(jm.triplet_loss, mining=mining), *batch),
        "plain JAX": plain,
        "pytorch-metric-learning": torch_grad(library, *batch),
    }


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


def info_nce(batch):
    from pytorch_metric_learning import losses

    return {
        OURS: jitted_grad(jm.info_nce_loss, *batch),
        "plain JAX": jitted_grad(plain_info_nce, *batch),
        "plain JAX in slabs": jitted_grad(functools.partial(plain_info_nce, slab=256), *batch),
        "pytorch-metric-learning": torch_grad(losses.SupConLoss(TEMPERATURE), *batch),
        "torch.compile": torch_grad(torch_info_nce, *batch, compiled=True),
    }


def memory_bank(anchors, size):
    bank, labels = labelled_batch(size + anchors, 128, 1024)
    batch = bank[:anchors], labels[:anchors], bank[anchors:], labels[anchors:]
    return {OURS: jitted_grad(our_bank, *batch), "plain JAX": jitted_grad(plain_bank, *batch)}


def counted(samples, classes):
    """The peer is told that the labels lie below their number, and so needs no sort."""

    def plain(labels):
        sizes = jnp.bincount(labels, length=len(labels)).astype(jnp.float32)
        return (sizes * (sizes - 1) * (len(labels) - sizes)).sum()

    _, labels = labelled_batch(samples, 1, classes, uneven=True)
    return {OURS: jitted(jm.count_triplets, labels), "plain JAX": jitted(plain, labels)}


STYLES = {
    "grad": jitted_grad,
    "eager value": eager,
    "eager grad": lambda loss, *args: eager(jax.value_and_grad(loss), *args),
    "vmap of 8": lambda loss, *args: jitted(
        jax.vmap(jax.value_and_grad(loss)), *(np.stack([each] * 8) for each in args)
    ),
}
_COSINE = {"metric": "cosine", "neg_margin": 0.02}
LOSSES = {
    "`triplet_loss`": (jm.triplet_loss, gathered_triplet),
    "`contrastive_loss`": (our_contrastive, plain_contrastive),
    "`contrastive_loss`, cosine": (
        functools.partial(jm.contrastive_loss, **_COSINE),
        functools.partial(plain_contrastive, **_COSINE),
    ),
    "`info_nce_loss`": (jm.info_nce_loss, plain_info_nce),
}


def wide(name, samples, features, classes, style="grad", **options):
    """A row of the sweep, beside plain JAX that also computes half precision in float32."""
    ours, plain = LOSSES[name]

    def widened(x, *rest):
        return plain(x.astype(jnp.promote_types(x.dtype, jnp.float32)), *rest)

    def build():
        batch = labelled_batch(samples, features, classes, **options)
        table = [positives_of(batch[1])] if plain is gathered_triplet else []
        precision = jax.enable_x64(batch[0].dtype == np.float64)
        make = precision(STYLES[style])
        contenders = {OURS: make(ours, *batch), "plain JAX": make(widened, *batch, *table)}
        return {peer: replace(each, run=precision(each.run)) for peer, each in contenders.items()}

    notes = [
        np.dtype(value).name if option == "dtype" else f"{option}={value}"
        for option, value in options.items()
    ]
    title = ", ".join([name, f"{samples} × {features}", f"{classes} classes", *notes, style])
    return Workload(title, build, tolerance=1e-2, wide=True)


def row(name, contenders, samples, classes, **options):
    return Workload(name, lambda: contenders(labelled_batch(samples, 128, classes), **options))


WORKLOADS = [
    row("`triplet_loss`, 1024 × 128, classes of 4", triplets, 1024, 256),
    row("`triplet_loss`, 256 × 128, classes of 4", triplets, 256, 64),
    row("`triplet_loss`, 512 × 128, 10 classes", triplets, 512, 10),
    row("`triplet_loss`, 1024 × 128, semihard", triplets, 1024, 256, mining="semihard"),
    row("`triplet_loss`, 1024 × 128, batch-hard", triplets, 1024, 256, mining="batch_hard"),
    row("`contrastive_loss`, 1024 × 128", contrastive, 1024, 256),
    row("`info_nce_loss`, 4096 × 128", info_nce, 4096, 1024),
    wide("`triplet_loss`", 16, 8, 4),
    wide("`triplet_loss`", 64, 128, 16),
    wide("`triplet_loss`", 255, 33, 30, uneven=True),
    wide("`triplet_loss`", 256, 128, 2, spread=0.7),
    wide("`triplet_loss`", 3001, 128, 750),
    wide("`triplet_loss`", 128, 64, 10, dtype=jnp.bfloat16),
    wide("`triplet_loss`", 128, 64, 10, dtype=np.float64),
    wide("`triplet_loss`", 64, 32, 8, "vmap of 8"),
    wide("`triplet_loss`", 128, 64, 10, "eager grad"),
    wide("`contrastive_loss`", 32, 64, 8),
    wide("`contrastive_loss`", 255, 33, 30, uneven=True),
    wide("`contrastive_loss`", 1024, 128, 256),
    wide("`contrastive_loss`", 1000, 128, 10, spread=0.1),
    wide("`contrastive_loss`", 1000, 128, 250, spread=0.1),
    wide("`contrastive_loss`, cosine", 1000, 128, 250, offset=80),
    wide("`contrastive_loss`", 3001, 128, 100),
    wide("`contrastive_loss`", 512, 128, 100, dtype=jnp.bfloat16),
    wide("`contrastive_loss`", 512, 128, 100, dtype=np.float64),
    wide("`contrastive_loss`", 128, 64, 10, "vmap of 8"),
    wide("`contrastive_loss`", 128, 64, 10, "eager value"),
    wide("`info_nce_loss`", 32, 64, 16),
    wide("`info_nce_loss`", 256, 768, 128),
    wide("`info_nce_loss`", 1000, 128, 10, spread=0.1),
    wide("`info_nce_loss`", 128, 64, 10, "vmap of 8"),
    wide("`info_nce_loss`", 128, 64, 10, "eager grad"),
    Workload(
        "`info_nce_loss`, 256 × 128 against a bank of 16,384, grad",
        lambda: memory_bank(256, 16_384),
        wide=True,
    ),
    Workload("`count_triplets`, 1024 labels, 100 classes", lambda: counted(1024, 100), wide=True),
]
if jax.default_backend() != "cpu":
    WORKLOADS += [
        row("`contrastive_loss`, 16384 × 128", contrastive, 16384, 4096),
        row("`info_nce_loss`, 16384 × 128", info_nce, 16384, 4096),
    ]
