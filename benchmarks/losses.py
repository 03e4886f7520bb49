"""The token losses, `masked_loss` and `accumulate`."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, jitted, jitted_grad, torch_grad

IGNORED = -100


def tokens(count, classes, dtype=np.float32):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(count) < 1 / 3, IGNORED, rng.integers(classes, size=count))
    return rng.standard_normal((count, classes), np.float32).astype(dtype), labels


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


def cross_entropy(batch):
    import torch

    return {
        OURS: jitted_grad(jm.cross_entropy, *batch),
        "optax": jitted_grad(plain_cross_entropy, *batch),
        "PyTorch": torch_grad(torch.nn.functional.cross_entropy, *batch),
        "torch.compile": torch_grad(torch.nn.functional.cross_entropy, *batch, compiled=True),
    }


def head(count, features, classes, ignored=0.5, dtype=np.float32):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(count) < ignored, IGNORED, rng.integers(classes, size=count))
    hidden, table = (rng.standard_normal((n, features), np.float32) for n in (count, classes))
    return hidden.astype(dtype), (table / features**0.5).astype(dtype), labels


def plain_head(hidden, table, labels):
    logits = hidden @ table.T
    return plain_cross_entropy(logits.astype(jnp.promote_types(logits.dtype, "float32")), labels)


def linear_cross_entropy(batch):
    """PyTorch drops the ignored rows first. Under `jit`, plain JAX cannot."""
    import torch
    from torch.nn import functional

    def kept_rows(loss):
        def of_kept(hidden, table, labels):
            kept = labels != IGNORED
            return loss(hidden[kept], table, labels[kept])

        return torch_grad(of_kept, *batch, argnums=(0, 1))

    def whole(hidden, table, labels):
        return functional.cross_entropy(hidden @ table.T, labels)

    chunked = functools.partial(
        functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
    )
    return {
        OURS: jitted_grad(jm.linear_cross_entropy, *batch, argnums=(0, 1)),
        "plain JAX": jitted_grad(plain_head, *batch, argnums=(0, 1)),
        "PyTorch": kept_rows(whole),
        "PyTorch, chunked": kept_rows(chunked),
        "torch.compile": kept_rows(torch.compile(whole, dynamic=False)),
    }


def per_document(number=16):
    batch = head(1024, 128, 8192)
    ids = np.arange(1024) * number // 1024

    def ours(hidden, table, labels, ids):
        return jm.linear_cross_entropy(hidden, table, labels, segments=ids, num_segments=number)

    def plain(hidden, table, labels, ids):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels.clip(0))
        ids = jnp.where(labels == IGNORED, -1, ids)
        total, count = (jax.ops.segment_sum(x, ids, number) for x in (losses, jnp.ones(len(ids))))
        return total / count

    return {
        name: jitted_grad(lambda *args, fn=fn: (fn(*args) ** 2).sum(), *batch, ids, argnums=(0, 1))
        for name, fn in ((OURS, ours), ("plain JAX", plain))
    }


def with_options(smoothing=0.1, z_loss=1e-4, cap=30.0):
    def plain(logits, labels):
        scores = cap * jnp.tanh(logits / cap)
        normalizer = jax.nn.logsumexp(scores, -1)
        at_label = jnp.take_along_axis(scores, labels.clip(0)[:, None], -1)[:, 0]
        losses = normalizer - (1 - smoothing) * at_label - smoothing * scores.mean(-1)
        return (losses + z_loss * normalizer**2).mean(where=labels != IGNORED)

    ours = functools.partial(
        jm.cross_entropy, label_smoothing=smoothing, z_loss=z_loss, soft_cap=cap
    )
    batch = tokens(512, 8192)
    return {OURS: jitted_grad(ours, *batch), "plain JAX": jitted_grad(plain, *batch)}


def of_probabilities():
    batch = tokens(1024, 1000)[0], np.random.default_rng(1).dirichlet(np.ones(1000), 1024)
    return {
        OURS: jitted_grad(jm.cross_entropy, *batch),
        "plain JAX": jitted_grad(lambda *args: optax.softmax_cross_entropy(*args).mean(), *batch),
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
    "both grads": functools.partial(jitted_grad, argnums=(0, 1)),
    "value only": jitted,
    "eager value": eager,
    "eager grad": lambda loss, *args: eager(jax.value_and_grad(loss), *args),
    "vmap of 8": lambda loss, *args: jitted(
        jax.vmap(jax.value_and_grad(loss)), *(np.stack([each] * 8) for each in args)
    ),
}
LOSSES = {
    "cross_entropy": (jm.cross_entropy, plain_cross_entropy, tokens),
    "linear_cross_entropy": (jm.linear_cross_entropy, plain_head, head),
    "masked_loss": (our_huber, plain_huber, regression),
}


def wide(name, *sizes, style="grad", **options):
    """A row of the sweep, beside plain JAX that also computes half precision in float32."""
    ours, plain, data = LOSSES[name]

    def widened(x, *rest):
        is_head = plain is plain_head  # its matmul takes half precision, and it widens the logits
        return plain(x if is_head else x.astype(jnp.promote_types(x.dtype, jnp.float32)), *rest)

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
    shape = " × ".join(map(str, sizes))
    title = ", ".join([f"`{name}`", shape, *notes, style])
    return Workload(title, build, tolerance=1e-2, wide=True)


def row(name, contenders, data, *sizes, **options):
    return Workload(name, lambda: contenders(data(*sizes, **options)))


WORKLOADS = [
    row("`cross_entropy`, 512 × 8192, a third ignored", cross_entropy, tokens, 512, 8192),
    *(
        row(
            f"`linear_cross_entropy`, 2048 × 256 × 32,000, {ignored:.0%} ignored",
            linear_cross_entropy,
            head,
            *(2048, 256, 32_000, ignored),
        )
        for ignored in (0, 0.5, 0.85)
    ),
    wide("cross_entropy", 32, 10),
    wide("cross_entropy", 65536, 10),
    wide("cross_entropy", 4096, 100),
    wide("cross_entropy", 835, 50257),
    wide("cross_entropy", 512, 8192, dtype=jnp.bfloat16),
    wide("cross_entropy", 256, 1000, dtype=np.float64),
    wide("cross_entropy", 512, 8192, style="value only"),
    wide("cross_entropy", 256, 1000, style="eager grad"),
    wide("cross_entropy", 256, 1000, style="vmap of 8"),
    wide("linear_cross_entropy", 32, 16, 10, style="both grads"),
    wide("linear_cross_entropy", 65536, 32, 10, style="both grads"),
    wide("linear_cross_entropy", 1000, 100, 1001, style="both grads"),
    wide("linear_cross_entropy", 1000, 100, 1001, ignored=0, style="both grads"),
    wide("linear_cross_entropy", 1024, 128, 8192, dtype=jnp.bfloat16, style="both grads"),
    wide("linear_cross_entropy", 1024, 128, 8192),
    wide("linear_cross_entropy", 1024, 128, 8192, style="value only"),
    wide("linear_cross_entropy", 1024, 128, 8192, style="eager grad"),
    wide("linear_cross_entropy", 512, 64, 4096, style="vmap of 8"),
    Workload("`linear_cross_entropy`, 1024 × 128 × 8192, 16 segments", per_document, wide=True),
    Workload("`cross_entropy`, 512 × 8192, smoothing, z-loss, cap", with_options, wide=True),
    Workload("`cross_entropy`, 1024 × 1000, probabilities", of_probabilities, wide=True),
    wide("masked_loss", 32, 10),
    wide("masked_loss", 1024, 1024),
    wide("masked_loss", 255, 33, style="eager value"),
    Workload("`accumulate`, AdamW, 2^20 parameters", lambda: accumulation(2**20), wide=True),
]
if jax.default_backend() != "cpu":
    WORKLOADS += [
        row("`cross_entropy`, 8192 × 32768, a third ignored", cross_entropy, tokens, 8192, 32768),
    ]
