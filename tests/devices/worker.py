"""One process of a small training run: `python -m tests.devices.worker ADDRESS RANK`."""

import json
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm


def train(devices):
    """The trained weights, with the batch split over `devices`."""
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    rng = np.random.default_rng(0)
    pattern = jm.BlockPattern.banded((8, 8), (2, 2), lower=1)
    weights = jm.BlockSparse.from_dense(rng.normal(size=(8, 8)).astype(np.float32), pattern)
    batch = rng.normal(size=(16, 8)).astype(np.float32), np.arange(16) % 3, np.arange(16) < 11
    batch = [
        jax.make_array_from_callback(each.shape, NamedSharding(mesh, P("data")), each.__getitem__)
        for each in batch
    ]
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(weights, batch):
        x, labels, kept = batch
        embeddings = x @ weights
        overshoot = jm.nonzero_mean(
            jax.nn.relu(embeddings - 1), where=kept[:, None], axis_name="data"
        )
        return overshoot + jm.triplet_loss(embeddings, labels, where=kept, axis_name="data")

    @jax.jit
    def step(weights, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(weights, batch), state)
        return optax.apply_updates(weights, updates), state

    weights, state = jax.device_get((weights, optimizer.init(weights)))
    for _ in range(5):
        weights, state = jax.device_get(step(weights, state, batch))

    # Then pruned while sharded, and multiplied where its blocks lie.
    dense = np.asarray(weights.todense())
    rows = jax.make_array_from_callback((8, 8), NamedSharding(mesh, P("data")), dense.__getitem__)
    pruned = jm.prune_model(rows, 2, 0.4, which=True, multiple_of=2)
    whole = jax.jit(lambda w: np.eye(8) @ w, out_shardings=NamedSharding(mesh, P()))(pruned)
    return np.concatenate([dense, whole])


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    print(json.dumps([jax.device_count(), train(jax.devices()).tolist()]))
