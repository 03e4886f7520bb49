import importlib.util
import os

import jax
import numpy as np
import pytest

PEERS = ("torch", "dice_ml", "dit", "kornia", "pytorch_metric_learning", "pyversity", "vendi_score")

# CI sets the variable, so that a missing peer fails the run instead of skipping these tests.
if not os.environ.get("JAXMASK_REQUIRE_PARITY") and not all(map(importlib.util.find_spec, PEERS)):
    pytest.skip("the parity tests need the `parity` extra", allow_module_level=True)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param
