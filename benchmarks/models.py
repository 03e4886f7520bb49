"""Whole AdamW steps of three kinds of model, each beside the same model in plain JAX."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from benchmarks import losses, pairs
from benchmarks.harness import OURS, Workload
from benchmarks.training import Gathered, in_jax


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]


def mlp(layers, x):
    return jax.nn.gelu(x @ layers[0]) @ layers[1]


def language_model():
    """A tied table around one block, on text of which 70% is prompt."""
    _, table, labels = losses.head(2048, 256, 32_000, ignored=0.7)
    params, tokens = (table, weights((256, 1024), (1024, 256))), np.roll(labels.clip(0), 1)

    def with_head(head):
        def loss(params, tokens, labels):
            table, layers = params
            return head(table[tokens] + mlp(layers, table[tokens]), table, labels)

        return in_jax(loss, params, (tokens, labels))

    return {OURS: with_head(jm.linear_cross_entropy), "plain JAX": with_head(losses.plain_head)}


def encoder():
    batch, params = pairs.labelled_batch(4096, 384, 1024)[:2], weights((384, 512), (512, 128))

    def with_loss(loss):
        return in_jax(lambda params, x, labels: loss(mlp(params, x), labels), params, batch)

    return {
        OURS: with_loss(lambda *batch: jm.info_nce_loss(*batch, temperature=pairs.TEMPERATURE)),
        "plain JAX": with_loss(pairs.plain_info_nce),
        "plain JAX, in slabs": with_loss(lambda *batch: pairs.plain_info_nce(*batch, slab=256)),
    }


def transformer(layers, x, dot=jnp.dot):
    for query, key, value, mix, up, down in layers:
        heads = (dot(x, w).reshape(4, 64, 16, 64) for w in (query, key, value))
        x = jax.nn.standardize(x + dot(jax.nn.dot_product_attention(*heads).reshape(x.shape), mix))
        x = jax.nn.standardize(x + dot(jax.nn.gelu(dot(x, up)), down))
    return jnp.mean(x**3 + x**2)


def pruned_transformer():
    layer = weights(*[(1024, 1024)] * 4, (1024, 4096), (4096, 1024))
    sparse = jm.prune_model([layer], 64, 0.1, which=True, per_matrix=True)
    x = np.random.default_rng(1).standard_normal((256, 1024), np.float32)

    def each(fn, layers):
        return jax.tree.map(fn, layers, is_leaf=jm.is_sparse)

    def gathering(layers, x):
        layers = each(lambda w: Gathered(w.blocks[0], w.pattern), layers)
        return transformer(layers, x, operator.matmul)

    def masking(layers, x, masks):
        return transformer(jax.tree.map(jnp.multiply, layers, masks), x)

    dense, masks = (
        each(fn, sparse) for fn in (jm.BlockSparse.todense, lambda w: w.pattern.to_mask())
    )
    return {
        OURS: in_jax(jm.sparsify(transformer), sparse, (x,)),
        "JAX, gathered": in_jax(gathering, sparse, (x,)),
        "masked dense JAX": in_jax(masking, dense, (x, masks)),
    }


WORKLOADS = [
    Workload("Training step: a language model, 2048 × 256 × 32,000, 70% ignored", language_model),
    Workload("Training step: an encoder with InfoNCE, batch 4096", encoder),
    Workload(
        "Training step: a transformer layer, 256 × 1024, 10% of blocks of 64", pruned_transformer
    ),
]
