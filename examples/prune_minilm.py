"""Prune all-MiniLM-L6-v2's linear layers by 75% in steps, while it learns its own embeddings.

Each run prunes once more, fine-tunes, and saves. The next one resumes from what it saved:

    for step in 1 2 3 4; do python examples/prune_minilm.py checkpoints; done

It reports, for held-out sentences, the cosine with the dense model's embedding, and how often that
embedding is the nearest among those of all the sentences.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from minilm import Encoder, pretrained, sentences, tokenize

import jaxmask as jm

BLOCK, DENSITIES, HELD_OUT = 16, (0.7, 0.5, 0.35, 0.25), 128
encode = jax.jit(jm.sparsify(Encoder().apply))
optimizer = optax.adam(3e-4)


def is_kernel(path, node):
    return path[-1].key == "kernel"


def split(params):
    """The embeddings stay frozen, and so do the indices of the blocks, being integers."""
    return jm.partition(params, {"params": {name: name == "layers" for name in params["params"]}})


@jax.jit
def train(params, state, tokens, targets):
    def loss(values):
        return -(encode(jm.combine(values, frozen), tokens) * targets).sum(1).mean()

    values, frozen = split(params)
    updates, state = optimizer.update(jax.grad(loss)(values), state)
    return jm.combine(optax.apply_updates(values, updates), frozen), state


def main(folder, steps):
    params, tokens = pretrained(), tokenize(sentences())
    batches = tokens[: len(tokens) // HELD_OUT * HELD_OUT].reshape(-1, HELD_OUT, tokens.shape[1])
    targets = np.concatenate([encode(params, batch) for batch in batches])
    state, done = optimizer.init(split(params)[0]), len(list(folder.glob("step_?")))

    def report(when):
        cosines = encode(params, tokens[:HELD_OUT]) @ targets.T
        found = np.mean(cosines.argmax(1) == np.arange(HELD_OUT))
        print(f"{when}: cosine {np.diagonal(cosines).mean():.3f}, finds itself {found:.0%}")

    with ocp.StandardCheckpointer() as checkpointer:
        if done:
            last = folder / f"step_{done}"
            patterns = checkpointer.metadata(last).custom_metadata
            params, state = checkpointer.restore(last, jm.with_patterns((params, state), patterns))
            report("resumed")
        if done == len(DENSITIES):
            return
        previous, density = params, DENSITIES[done]
        params = jm.prune_model(
            params, BLOCK, density, which=is_kernel, stacked=True, per_matrix=True
        )
        state = jm.repattern(state, params, previous=previous)
        report(f"pruned to {density:.0%}")
        for batch in np.random.default_rng(done).integers(HELD_OUT, len(targets), (steps, 16)):
            params, state = train(params, state, tokens[batch], targets[batch])
        report("fine-tuned")
        saved = params, state
        checkpointer.save(folder / f"step_{done + 1}", saved, custom_metadata=jm.patterns_of(saved))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--steps", type=int, default=150)
    main(**vars(parser.parse_args()))
