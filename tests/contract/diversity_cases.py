import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
x, y = rng.normal(size=(8, 3)), rng.normal(size=(5, 3))
feature_weights, quality = rng.uniform(0.5, 2, 3), rng.uniform(0.5, 2, 8)
close = x.copy()
close[5] = close[1] + [0.01, 0.02, -0.01]
where = np.array([1, 1, 0, 0, 1, 1, 1, 0], bool)
masked = {"data": {"where": where}, "hidden": ~where[:, None]}


def log_dpp(x, scale, feature_weights, quality, jitter, where):
    kernel = jm.InverseKernel(scale=scale, feature_weights=feature_weights)
    return jm.log_dpp_diversity(x, kernel=kernel, quality=quality, jitter=jitter, where=where)


def mean_of_picks(pick, x, where):
    """The indices have no gradient, so the suite checks what they select."""
    indices, valid = pick(x, 3, where=where)
    picked = (
        (jnp.arange(len(x), dtype=indices.dtype)[:, None] == indices[None, :]) & valid[None, :]
    ).any(1)
    # With no valid pick, the mean runs over all that is kept.
    return jm.masked_mean(x, (picked | ~valid[0] & jnp.asarray(where, bool))[:, None])


def marginals(x, given, log_quality, where):
    kernel = jm.ExponentialKernel(scale="auto")
    return jm.dpp_marginals(x, kernel=kernel, given=given, log_quality=log_quality, where=where)


def rate_of_corpus(x, eps, where, axis_name=None):
    batch = jm.GramSum.of(x, normalize=False, where=where)
    return jm.coding_rate(batch + batch, eps=eps, axis_name=axis_name)


CASES = [
    Case(
        "pairwise_distances",
        lambda x, y, w: jm.pairwise_distances(x, y, metric="cosine", feature_weights=w),
        (x, y, feature_weights),
        any_batch=True,
    ),
    Case(
        "ExponentialKernel",
        lambda x, scale, w: jm.ExponentialKernel("manhattan", scale, w)(x),
        (x, 2.0, feature_weights),
        any_batch=True,
        all_pairs=True,
    ),
    Case(
        "log_dpp_diversity",
        log_dpp,
        (close, 1.5, feature_weights, quality, 0.01),
        all_pairs=True,
        **masked,
    ),
    Case(
        "log_dpp_diversity-large",
        lambda x, scale: jm.log_dpp_diversity(
            x, kernel=jm.InverseKernel("sqeuclidean", scale), jitter=0.01
        ),
        (rng.normal(size=(36, 12)), 8.0),
        all_pairs=True,
    ),
    Case(
        "pairwise_distances-large",
        jm.pairwise_distances,
        (rng.normal(size=(36, 12)),),
        any_batch=True,
        all_pairs=True,
    ),
    Case(
        "dpp_diversity",
        lambda x, where: jm.dpp_diversity(x, kernel=jm.CosineKernel(), where=where),
        (rng.normal(size=(8, 6)),),
        empty=1.0,
        **masked,
    ),
    Case(
        "log_dpp_diversity-low-rank",
        lambda x, jitter: jm.log_dpp_diversity(x, kernel=jm.CosineKernel(), jitter=jitter),
        (x, 0.1),
    ),
    Case(
        "vendi_score",
        lambda x, order, weights, **options: jm.vendi_score(
            x, order=order, weights=weights, **options
        ),
        (x, 0.6, quality),
        second_order=False,
        axis_name=True,
        **masked,
    ),
    Case(
        "coding_rate",
        lambda x, eps, where: jm.coding_rate(x, eps=eps, where=where),
        (x, 0.7),
        **masked,
    ),
    Case("GramSum", rate_of_corpus, (x, 0.7), axis_name=True, **masked),
    Case("select_diverse", functools.partial(mean_of_picks, jm.select_diverse), (x,), **masked),
    Case(
        "sample_dpp",
        functools.partial(
            mean_of_picks, lambda *args, where: jm.sample_dpp(jax.random.key(0), *args, where=where)
        ),
        (x,),
        all_pairs=True,
        **masked,
    ),
    Case(
        "dpp_log_prob",
        lambda x, quality, subset: jm.dpp_log_prob(
            x, subset, k=2, kernel=jm.CosineKernel(), quality=quality
        ),
        (x, quality),
        data={"subset": np.isin(np.arange(8), [2, 4])},
    ),
    Case("dpp_marginals", marginals, (x, y[:2], quality - 1), all_pairs=True, **masked),
]
