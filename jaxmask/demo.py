"""Train a block-sparse network on handwritten digits: `python -m jaxmask.demo`."""

from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.colors import CenteredNorm
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxmask as jm

STEPS, BATCH = 600, 128
PICTURE = "jaxmask-demo.png"
OPTIMIZER = optax.adamw(optax.cosine_decay_schedule(5e-3, STEPS), weight_decay=0.1)

Params = dict[str, Any]


def init(key: jax.Array) -> Params:
    keys = jax.random.split(key, 5)
    first = jm.BlockPattern.random(keys[0], (64, 256), (16, 16), density=0.5)
    second = jm.BlockPattern.random(keys[1], (256, 256), (32, 32), density=0.25)
    return {
        "first": jm.BlockSparse.init(keys[2], first),
        "second": jm.BlockSparse.init(keys[3], second),
        "head": jax.random.normal(keys[4], (256, 10)) / 16,
    }


def network(params: Params, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    hidden = jax.nn.relu(images @ params["first"])
    embeddings = jax.nn.relu(hidden @ params["second"])
    return embeddings @ params["head"], embeddings


def loss(params: Params, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, embeddings = network(params, images)
    is_right = labels[:, None] == jnp.arange(10)
    right_score = jnp.sum(scores, axis=1, where=is_right, keepdims=True)
    # Most hinges soon reach zero. Averaging only the others keeps the gradient alive.
    hinges = jax.nn.relu(1 + scores - right_score)
    hinge, active = jm.nonzero_mean(hinges, where=~is_right, return_count=True)
    diversity = jm.log_dpp_diversity(embeddings) / len(images)
    return hinge - 0.5 * diversity, active / jnp.sum(~is_right)


@jax.jit
def step(params: Params, state: optax.OptState, images: jax.Array, labels: jax.Array) -> tuple:
    gradient, active_share = jax.grad(loss, has_aux=True)(params, images, labels)
    updates, state = OPTIMIZER.update(gradient, state, params)
    return optax.apply_updates(params, updates), state, active_share


def draw(params: Params, active_shares: list, embeddings: jax.Array, labels: jax.Array) -> None:
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    left.plot(active_shares, linewidth=0.6)
    left.set(title="Share of hinges that are active", xlabel="step")
    left.set_yscale("symlog", linthresh=1e-3)
    middle.imshow(params["second"].todense(), cmap="RdBu", norm=CenteredNorm(halfrange=0.3))
    middle.set(title="The second layer's weights", xlabel="output", ylabel="input")
    dots = right.scatter(*PCA(2).fit_transform(embeddings).T, c=labels, cmap="tab10", s=12)
    right.legend(*dots.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5))
    right.set(title="Held-out embeddings, by digit", xticks=[], yticks=[])
    figure.savefig(PICTURE, dpi=110)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16, labels, test_size=0.25, stratify=labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, split)
    params = init(jax.random.key(0))
    state, active_shares = OPTIMIZER.init(params), []
    rng = np.random.default_rng(0)
    for _ in trange(STEPS, desc="training"):
        batch = rng.choice(len(train_images), BATCH, replace=False)
        params, state, share = step(params, state, train_images[batch], train_labels[batch])
        active_shares.append(float(share))

    scores, embeddings = network(params, test_images)
    final_share = np.mean(active_shares[-100:])
    stored = optax.tree.size(params)
    dense = sum(np.prod(weights.shape) for weights in params.values())
    print(f"held-out accuracy  {np.mean(scores.argmax(1) == test_labels):.1%}")
    print(f"active losses      {active_shares[0]:.1%} at first, {final_share:.2%} at the end")
    print(f"parameters         {stored:,} stored, {dense:,} if dense")
    draw(params, active_shares, embeddings, test_labels)
    print(f"picture            {PICTURE}")


if __name__ == "__main__":
    main()
