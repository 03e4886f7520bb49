"""The engine of the pair losses, with mining and references, on each route that it can take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from jaxmask._ops.tuning import CPU, PairSlab, TripletPasses
from tests.data import of_kind
from tests.helpers import assert_close, temporary_bytes
from tests.losses import reference

# Enough features for the Gram formula, and sizes that no other test has traced with whole slabs.
SAMPLES, REFERENCES, FEATURES = 43, 50, 32


def mined(mining):
    return jm.triplet_loss, reference.triplet, {"margin": 1.0, "mining": mining}


LOSSES = {
    "semihard": mined("semihard"),
    "hard": mined("hard"),
    "batch_hard": mined("batch_hard"),
    "contrastive": (jm.contrastive_loss, reference.contrastive, {"neg_margin": 8.0}),
    "info_nce": (jm.info_nce_loss, reference.info_nce, {"temperature": 0.02}),
}


@pytest.fixture
def small_slabs(monkeypatch):
    """Four slabs, of which the last overlaps. Those with a class of 20 sort."""
    monkeypatch.setattr(CPU, "PAIR_SLAB", PairSlab(0, 0, 12))
    monkeypatch.setattr(CPU, "TRIPLET_PASSES", TripletPasses(2, 3, 20))
    monkeypatch.setattr(CPU, "FEW_TRIPLETS", 0)


@functools.cache
def with_gradients(name):
    loss, _, options = LOSSES[name]

    def of_sets(x, references, labels, **masks):
        return loss(x, labels, references=references, **masks, **options)

    return jax.jit(jax.value_and_grad(of_sets, (0, 1)))


def check(name, samples, has_bank, kind, classes, seed):
    """Masked rows are NaN, and some of the references are copies of anchors."""
    rng = np.random.default_rng(seed)
    x, bank = of_kind(kind, samples, FEATURES, seed=seed), None
    labels, masks = rng.integers(classes, size=samples), {"where": rng.random(samples) < 0.9}
    if has_bank:
        bank = np.concatenate([x[:5], of_kind(kind, REFERENCES - 5, FEATURES, seed=seed + 1)])
        masks["reference_labels"] = rng.integers(classes, size=REFERENCES)
        masks["reference_where"] = rng.random(REFERENCES) < 0.9
    _, definition, options = LOSSES[name]
    (value, _), gradients = definition(x, labels, references=bank, **masks, **options)
    x = np.where(masks["where"][:, None], x, np.nan)
    if has_bank:
        bank = np.where(masks["reference_where"][:, None], bank, np.nan)
    assert_close(with_gradients(name)(x, bank, labels, **masks), (value, gradients), 5e-5)


any_batch = given(
    kind=st.sampled_from(["normal", "quantised", "duplicated", "clustered"]),
    classes=st.sampled_from([2, 5, 30]),
    seed=st.integers(0, 999),
)


@pytest.mark.parametrize(
    ("name", "has_bank"),
    [
        ("semihard", False),
        ("contrastive", False),
        ("info_nce", True),
        pytest.param("hard", True, marks=pytest.mark.slow),
        pytest.param("batch_hard", False, marks=pytest.mark.slow),
        pytest.param("contrastive", True, marks=pytest.mark.slow),
    ],
)
@any_batch
def test_in_several_slabs(small_slabs, name, has_bank, kind, classes, seed):
    check(name, SAMPLES, has_bank, kind, classes, seed)


@pytest.mark.parametrize("name", ["hard", "info_nce"])
@any_batch
def test_in_one_symmetric_slab(name, kind, classes, seed):
    check(name, SAMPLES + 1, False, kind, classes, seed)


@pytest.mark.slow
def test_derivatives_of_every_order_in_several_slabs(small_slabs, x64):
    """A symmetric loss gives the anchors the whole gradient, which must not mislead the others."""
    x, labels = reference.batch(9, 3, 3)
    floats, along = (np.float64(x), 2.0), (np.float64(reference.batch(9, 3, 3, seed=1)[0]), 0.5)

    def derivatives(loss):
        gradient = jax.grad(lambda floats: loss(*floats) ** 2)
        return jax.jvp(loss, floats, along), jax.vjp(gradient, floats)[1](along)

    def ours(x, margin):
        return jm.contrastive_loss(x, labels, neg_margin=margin)

    def plain(x, margin):
        d, masks = reference.distances(x, "euclidean"), reference.pair_masks(labels, labels < 99)
        return sum(
            reference.nonzero_mean(*each)[0] for each in zip((d, margin - d), masks, strict=True)
        )

    results = [jax.jit(functools.partial(derivatives, each))() for each in (ours, plain)]
    assert_close(*results, 1e-12)


@pytest.mark.parametrize("spread", [0, 1e-5, 1e-2])
def test_a_few_close_pairs_in_each_row_are_measured_again(spread):
    labels = np.arange(SAMPLES + 1) // 2
    x = of_kind("normal", SAMPLES + 1, FEATURES)
    x = x[2 * labels] + np.float32(spread) * x[::-1]
    (value, _), gradient = reference.contrastive(x, labels)
    assert_close(jax.value_and_grad(jm.contrastive_loss)(x, labels), (value, gradient))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [jm.triplet_loss, jm.contrastive_loss, jm.info_nce_loss])
def test_65536_samples_need_under_a_gibibyte(loss):
    n = 65_536
    shapes = jax.ShapeDtypeStruct((n, 128), jnp.float32), jax.ShapeDtypeStruct((n,), jnp.int32)
    assert temporary_bytes(jax.value_and_grad(loss), *shapes) < 2**30
