import functools

import jax
import numpy as np
import optax
import pytest

import jaxmask as jm
from jaxmask._core.dispatch import as_if_on
from jaxmask._ops.distances import by_matmul
from tests.data import normal, of_kind
from tests.helpers import assert_close
from tests.losses import reference

SHAPE, LABELS = (40, 24), np.arange(40) % 3


@jax.jit
@functools.partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
def step(x, temperature, labels=LABELS):
    return jm.info_nce_loss(x, labels, temperature=temperature, return_count=True)


@pytest.mark.parametrize("temperature", [1e3, 0.1, 1e-4, 1e-18])
def test_any_temperature_and_its_gradient(temperature):
    x = normal(*SHAPE)
    expected, gradient = reference.info_nce(x, LABELS, temperature=temperature)
    ahead, behind = (
        reference.info_nce(x, LABELS, temperature=temperature * factor)[0][0]
        for factor in (1 + 1e-5, 1 - 1e-5)
    )
    slope = (ahead - behind) / (2e-5 * temperature)
    assert_close(step(x, temperature), (expected, (gradient, slope)), 1e-4)


@pytest.mark.parametrize("kind", ["clustered", "anisotropic"])
def test_a_small_temperature_resolves_close_pairs(kind):
    """The clusters are 1e-4 wide in cosine distance, where `1 - cos` has three digits left."""
    x = of_kind(kind, *SHAPE)
    result, (gradient, _) = step(x, 1e-4)
    assert_close((result, gradient), reference.info_nce(x, LABELS, temperature=1e-4), 1e-4)


@pytest.mark.slow
def test_the_coldest_gradient_of_an_odd_sized_batch(schedule):
    """On a CPU it reads columns as rows, which holds only if the matmul is exactly symmetric."""
    x, labels = normal(1001, 777), np.arange(1001) % 7
    expected, gradient = reference.info_nce(x, labels, temperature=1e-12)
    result, (ours, _) = step(x, 1e-12, labels)
    assert_close((result, ours), (expected, gradient))


def test_the_matmul_of_an_accelerator_need_not_be_symmetric(monkeypatch):
    exact = by_matmul.products
    x, labels = normal(39, 24), LABELS[:39]  # a size that no other test has traced
    skew = np.float32(1 + 2.0**-22 * np.tri(39))
    monkeypatch.setattr(by_matmul, "products", lambda *points: exact(*points) * skew)
    with as_if_on("cuda"):
        result, (gradient, _) = step(x, 1e-12, labels)
    assert_close((result, gradient), reference.info_nce(x, labels, temperature=1e-12))


def test_a_solved_batch_has_no_loss_and_no_gradient_however_cold():
    labels = np.arange(40) // 2
    (loss, _), gradients = step(normal(*SHAPE)[labels], 1e-30, labels)
    assert loss == 0
    assert not any(np.any(each) for each in gradients)


@pytest.mark.parametrize("temperature", [0.0, -0.1, np.nan])
def test_a_temperature_that_is_not_positive_gives_nan(temperature):
    assert np.isnan(step(normal(*SHAPE), temperature)[0][0])


def test_anchors_with_no_positive_are_only_negatives():
    x, labels = normal(*SHAPE), np.maximum(np.arange(40), 5)
    (loss, count), (gradient, _) = step(x, 0.1, labels)
    assert count == 6
    assert_close(((loss, count), gradient), reference.info_nce(x, labels))
    (loss, count), gradients = step(x, 0.1, np.arange(40))
    assert (loss, count) == (0, 0)
    assert not any(np.any(each) for each in gradients)


def test_a_row_of_zeros_is_orthogonal_to_all():
    x = np.ones(SHAPE, np.float32)
    x[0] = 0
    (loss, _), (gradient, _) = step(x, 1.0, np.maximum(np.arange(40), 1))
    # Anchor 0 finds its positive among 39 alike; anchor 1 at distance 1, beside 38 at distance 0.
    assert_close(loss, (np.log(39) + np.log(1 + 38 * np.e)) / 2)
    assert not gradient[0].any()


def test_two_towers_give_the_cross_entropy_of_their_logits():
    rows = np.arange(8)

    def ours(x, y):
        return jm.info_nce_loss(x, rows, references=y, reference_labels=rows)

    def plain(x, y):
        logits = 10 * (1 - reference.distances(x, "cosine", y))
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows).mean()

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(*normal(2, 8, 5)) for f in (ours, plain)))


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "scale"), [("euclidean", 1e37), ("sqeuclidean", 1e-12)])
def test_other_metrics_at_extreme_scales(metric, scale):
    x = normal(*SHAPE) * np.float32(scale)
    options = {"metric": metric, "temperature": scale if metric == "euclidean" else 9 * scale**2}
    (value, _), gradient = reference.info_nce(x, LABELS, **options)
    loss, ours = jax.value_and_grad(jm.info_nce_loss)(x, LABELS, **options)
    assert_close(loss, value)
    if scale < 1:  # at 1e37 the gradient is subnormal
        assert_close(ours, gradient)
