import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from tests.devices.worker import train
from tests.helpers import assert_close


def test_two_processes_train_as_one_does():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.devices.worker", address, str(rank)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        expected = train(jax.devices("cpu")[:1])
        for worker in workers:
            devices, weights = json.loads(worker.communicate(timeout=240)[0].splitlines()[-1])
            assert devices == 2
            assert_close(np.array(weights), expected)
    finally:
        for worker in workers:
            worker.kill()
