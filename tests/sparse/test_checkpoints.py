import hashlib
import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.recipes import load_recipes
from tests.sparse.reference import RAGGED, dense, random_dynamic, random_matrix, stack

recipes = load_recipes()
LIBRARIES = "orbax", "flax", "equinox"
LOWER = jm.BlockPattern.from_block_mask(np.tri(3, dtype=bool), (2, 2))
# Written by version 0.1.0, and never to be regenerated: `np.arange(154).reshape(14, 11)` in RAGGED.
SAVED = Path(__file__).parent / "saved"
SAVED_MATRIX = np.arange(154).reshape(14, 11) * RAGGED.to_mask()

READER = """
import pickle, sys
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np, optax
from tests.sparse.recipes import load_recipes

recipes, folder = load_recipes(), Path(sys.argv[1])
params = {"w": jnp.zeros((7, 5)), "b": jnp.zeros(5)}
fresh = params, optax.adam(0.1).init(params)
trees = {name: getattr(recipes, f"load_{name}")(folder / name, fresh) for name in sys.argv[2:]}
trees["pickle"] = pickle.loads((folder / "pickle").read_bytes())
for name, (params, state) in trees.items():
    np.savez(folder / f"{name}.npz", params["w"].todense(), state[0].mu["w"].todense(), params["b"])
"""


def test_a_pruned_model_opens_in_a_new_process(tmp_path):
    rng = np.random.default_rng(0)
    params = jax.device_put({"w": rng.normal(size=(7, 5)), "b": rng.normal(size=5)})
    _, state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))
    params["w"] = jm.prune(params["w"], (2, 2), 0.75)
    tree = params, jm.repattern(state, params)
    for library in LIBRARIES:
        getattr(recipes, f"save_{library}")(tmp_path / library, tree)
    (tmp_path / "pickle").write_bytes(pickle.dumps(tree))

    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(SAVED.parents[2])}
    subprocess.run(
        [sys.executable, "-c", READER, tmp_path, *LIBRARIES], check=True, env=environment
    )

    expected = dense(params["w"]), dense(tree[1][0].mu["w"]), params["b"]
    for library in (*LIBRARIES, "pickle"):
        assert_close(list(np.load(tmp_path / f"{library}.npz").values()), expected, 0)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_recipes_restore_the_saved_matrix_into_another_pattern(library, tmp_path):
    lower, upper = random_matrix(LOWER), random_matrix(LOWER.T, seed=1)
    getattr(recipes, f"save_{library}")(tmp_path / "model", {"w": lower})
    restored = getattr(recipes, f"load_{library}")(tmp_path / "model", {"w": upper})
    assert_close(dense(restored["w"]), dense(lower), 0)


def test_bare_orbax_refuses_another_pattern(tmp_path):
    lower = random_matrix(LOWER)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", {"w": lower})
        checkpointer.wait_until_finished()
        same = checkpointer.restore(tmp_path / "model", {"w": random_matrix(LOWER, seed=1)})
        assert_close(same, lower, 0)
        with pytest.raises(ValueError, match=LOWER.T.fingerprint):
            checkpointer.restore(tmp_path / "model", {"w": random_matrix(LOWER.T)})


@pytest.mark.parametrize("library", ["flax", "equinox", "pickle"])
def test_checkpoints_of_the_first_release_still_open(library):
    path = SAVED / f"model.{library}"
    if library == "pickle":
        tree = pickle.loads(path.read_bytes())
    else:
        tree = getattr(recipes, f"load_{library}")(path, {"w": np.zeros((14, 11), np.float32)})
    assert_close(tree["w"].todense(), SAVED_MATRIX, 0)


def test_the_format_is_as_the_manual_says():
    w = jm.BlockSparse.from_dense(SAVED_MATRIX, RAGGED)
    data = json.loads(json.dumps(RAGGED.to_dict()))
    parts = [data[key] for key in ("row_sizes", "col_sizes", "block_rows", "block_cols")]
    numbers = [*map(len, parts[:3]), *(number for part in parts for number in part)]
    fingerprint = hashlib.sha256(struct.pack(f"<{len(numbers)}q", *numbers)).hexdigest()[:16]
    leaves = {path[0].key: leaf for path, leaf in jax.tree.leaves_with_path(w)}
    assert list(leaves) == [f"{shape}_{fingerprint}" for shape in ("4x3", "4x2", "2x3", "2x2")]
    assert_close(recipes.read_matrix(data, leaves), SAVED_MATRIX, 0)


# Version 1 of the dynamic format, never to be regenerated: `dynamic_model()`.
def dynamic_model():
    blocks = np.arange(24, dtype=np.float32).reshape(2, 2, 2, 3)
    d = jm.DynamicBlockSparse(blocks, [[2, 0], [1, 1]], [[0, 1], [1, 0]], (6, 6))
    return {"w": d, "mu": jm.partition(-d, True)[0]}


@pytest.mark.parametrize("library", ["flax", "equinox", "pickle"])
def test_saved_dynamic_matrices_still_open(library):
    path, template = (
        SAVED / f"dynamic.{library}",
        dict.fromkeys(("w", "mu"), np.zeros((2, 6, 6), "f")),
    )
    if library == "pickle":
        tree = pickle.loads(path.read_bytes())
    else:
        tree = getattr(recipes, f"load_{library}")(path, template)
    assert jax.tree.structure(tree) == jax.tree.structure(dynamic_model())
    assert_close(tree, dynamic_model(), 0)


def test_the_dynamic_format_is_as_the_manual_says():
    d = dynamic_model()["w"]
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in jax.tree.leaves_with_path(d)]
    assert keys == ["blocks", "block_rows", "block_cols"]
    assert d.block_rows.dtype == d.block_cols.dtype == np.int32
    assert_close(d.todense()[0, 4:, :3], d.blocks[0, 0], 0)
    sizes = {"version": 1, "shape": [6, 6], "block_shape": [2, 3], "count": 2, "indices": True}
    assert jm.patterns_of(dynamic_model()) == {"['w']": sizes, "['mu']": sizes | {"indices": False}}


def test_equinox_loads_a_dynamic_matrix_into_a_model_from_another_key(tmp_path):
    saved, other = (recipes.make_layer(jax.random.key(seed)) for seed in range(2))
    assert saved.weight.pattern != other.weight.pattern
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", saved)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", other)
    assert_close(dense(loaded.weight), dense(saved.weight), 0)


@pytest.mark.parametrize("start", ["dense", "dynamic"])
@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.1), optax.novograd(0.1)], ids=["adam", "novograd"]
)
def test_a_stack_and_its_state_restore_into_shapes_alone(start, optimizer, tmp_path):
    layers = stack([random_dynamic(LOWER), random_dynamic(LOWER.T)])
    params = {"w": layers.todense() if start == "dense" else jax.device_put(layers)}
    values = jm.partition(params, True)[0]
    state = optimizer.update(values, optimizer.init(values), values)[1]
    pruned = jm.prune_model(params, 2, 1 / 3, which=True, stacked=True)
    trained = pruned, jm.repattern(state, pruned, previous=params)
    recipes.save_orbax(tmp_path / "model", trained)
    restored = recipes.load_orbax(tmp_path / "model", jax.eval_shape(lambda: (params, state)))
    assert jax.tree.structure(restored) == jax.tree.structure(trained)
    assert_close(restored, trained, 0)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adafactor(0.1, min_dim_size_to_factor=2), optax.sm3(0.1)],
    ids=["adafactor", "sm3"],
)
def test_a_state_that_cannot_follow_blocks_restores_from_its_own_template(optimizer, tmp_path):
    params = {"w": random_matrix(LOWER)}
    trained = {
        "params": params,
        "state": optimizer.update(params, optimizer.init(params), params)[1],
    }
    recipes.save_orbax(tmp_path / "model", trained)
    shapes = {"params": {"w": jax.ShapeDtypeStruct((6, 6), np.float32)}}
    template = jm.with_patterns(shapes, jm.patterns_of(trained))
    template["state"] = jax.eval_shape(optimizer.init, template["params"])
    assert_close(recipes.load_orbax(tmp_path / "model", template), trained, 0)
