"""Assertions that the whole suite shares."""

import contextlib

import jax
import numpy as np


def assert_close(actual, expected, tol=1e-5, *, atol=0.0):
    """Each leaf is within `tol` of the expected leaf's largest entry. NaN equals nothing."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        size = np.abs(want[np.isfinite(want)]).max(initial=0.0)
        np.testing.assert_allclose(got, want, rtol=0, atol=atol + tol * size, equal_nan=False)


def assert_finite(tree):
    for leaf in jax.tree.leaves(tree):
        assert np.isfinite(np.asarray(leaf, np.float64)).all()


def temporary_bytes(fn, *args):
    """XLA's scratch memory for `fn`. The arguments may be `jax.ShapeDtypeStruct`s."""
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA compiles meanwhile."""
    seen = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
