"""Every family's cases, and the plain one-device answer that the checks compare with."""

import functools

import jax
import pytest

from tests.contract import (
    diversity_cases,
    information_cases,
    losses_cases,
    means_cases,
    pairs_cases,
    softarg_cases,
    sparse_cases,
)

FAMILIES = (
    means_cases,
    losses_cases,
    pairs_cases,
    diversity_cases,
    sparse_cases,
    softarg_cases,
    information_cases,
)
CASES = {case.name: case for family in FAMILIES for case in family.CASES}


def every_case(wanted=lambda case: True):
    # One worker runs all the checks of a case, so they share its compilations.
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(case, id=name, marks=pytest.mark.xdist_group(name))
            for name, case in CASES.items()
            if wanted(case)
        ],
    )


@functools.cache
def _compiled(name):
    return jax.jit(jax.value_and_grad(CASES[name].scalar))


def value_and_grad(case, floats=None, data=None):
    return _compiled(case.name)(floats or case.arrays(), data or case.data)


@functools.cache
def _mapped(name):
    return jax.jit(
        jax.vmap(lambda first, rest, data: _compiled(name)((first, *rest), data), (0, None, None))
    )


def mapped_value_and_grad(case, firsts):
    """Under `vmap` over the first argument."""
    return _mapped(case.name)(firsts, case.arrays()[1:], case.data)
