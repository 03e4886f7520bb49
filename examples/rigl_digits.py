"""RigL and SET beside a fixed random pattern of the same density, on scikit-learn's digits.

A whole run, with every regrowth, is one compiled program: `python examples/rigl_digits.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxmask as jm

WIDTH, BLOCK, ROUNDS, STEPS, SEEDS = 128, 1, 40, 50, 10
optimizer = optax.adam(3e-3)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.3, random_state=0)


def initial(key, density):
    shapes = (64, WIDTH), (WIDTH, WIDTH)
    *keys, last = jax.random.split(key, 3)
    patterns = (
        jm.BlockPattern.random(*each, BLOCK, density) for each in zip(keys, shapes, strict=True)
    )
    hidden = [jm.DynamicBlockSparse.init(*each) for each in zip(keys, patterns, strict=True)]
    return {"hidden": hidden, "head": jax.random.normal(last, (WIDTH, 10)) / WIDTH**0.5}


def logits(params, x):
    for w in params["hidden"]:
        x = jax.nn.relu(x @ w)
    return x @ params["head"]


def loss(params, key):
    batch = jax.random.choice(key, len(x), (64,))
    return jm.cross_entropy(logits(params, jnp.asarray(x)[batch]), jnp.asarray(y)[batch])


def step(carry, key):
    params, state = carry
    values, indices = jm.partition(params, True)
    gradient = jax.grad(lambda values: loss(jm.combine(values, indices), key))(values)
    updates, state = optimizer.update(gradient, state)
    return (jm.combine(optax.apply_updates(values, updates), indices), state), None


def regrown(params, key, share, by_gradient):
    dense = params | {"hidden": [w.todense() for w in params["hidden"]]}
    hidden = []
    for w, gradient in zip(params["hidden"], jax.grad(loss)(dense, key)["hidden"], strict=True):
        scores = jnp.where(
            by_gradient, jm.block_norms(gradient, BLOCK), jax.random.uniform(key, w.grid)
        )
        hidden.append(jm.regrow(w, scores, jnp.round(share * len(w.blocks)).astype(int)))
    return params | {"hidden": hidden}


@jax.jit
def accuracy(params, key, first_share, by_gradient):
    schedule = optax.cosine_decay_schedule(1.0, ROUNDS * 3 // 4)

    def one_round(at, carry):
        keys = jax.random.split(jax.random.fold_in(key, at), STEPS + 1)
        (previous, state), _ = jax.lax.scan(step, carry, keys[1:])
        params = regrown(previous, keys[0], first_share * schedule(at), by_gradient)
        return params, jm.repattern(state, params, previous=previous)

    state = optimizer.init(jm.partition(params, True)[0])
    params, _ = jax.lax.fori_loop(0, ROUNDS, one_round, (params, state))
    return jnp.mean(logits(params, x_test).argmax(1) == y_test)


if __name__ == "__main__":
    methods = {"fixed": (0.0, False), "SET": (0.3, False), "RigL": (0.3, True)}
    keys = jax.random.split(jax.random.key(0), SEEDS)
    for density in (0.016, 0.04, 0.1):
        for name, options in methods.items():
            runs = 100 * np.array([accuracy(initial(key, density), key, *options) for key in keys])
            print(
                f"{density:.1%} {name:>5}: {runs.mean():.1f} ± {runs.std(ddof=1) / SEEDS**0.5:.1f}%"
            )
