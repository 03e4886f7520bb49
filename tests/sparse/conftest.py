import jax
import pytest

from jaxmask._ops.block_matmul import ROUTES, schedule

# Part of jit's cache key, so that two routes never share a trace.
_FORCED_ROUTE = jax.make_user_context(None)


@pytest.fixture(params=list(ROUTES))
def route(request, monkeypatch):
    """Run a test on each route, whichever would be the fastest."""
    monkeypatch.setattr(schedule, "fastest_route", lambda *_: request.param)
    with _FORCED_ROUTE(request.param):
        yield request.param
