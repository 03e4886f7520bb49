import importlib.util
import os

import jax
import numpy as np
import pytest

# CI sets the variable, so that a missing torch fails the run instead of skipping these tests.
if not os.environ.get("JAXMASK_REQUIRE_PARITY") and importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param
