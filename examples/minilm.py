"""all-MiniLM-L6-v2 in stock Flax layers, and some English to run it on. Nothing here is sparse."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers import AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, WIDTH, HEADS = 6, 384, 12


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        heads = (nn.Dense(WIDTH, name=name)(x) for name in ("query", "key", "value"))
        heads = (each.reshape(*x.shape[:2], HEADS, -1) for each in heads)
        mixed = nn.dot_product_attention(*heads, mask=mask[:, None, None]).reshape(x.shape)
        x = nn.LayerNorm(1e-12, name="norm")(x + nn.Dense(WIDTH, name="mix")(mixed))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(x), approximate=False)
        return nn.LayerNorm(1e-12, name="last_norm")(x + nn.Dense(WIDTH, name="down")(hidden)), None


class Encoder(nn.Module):
    """Token ids, with 0 as padding, to one unit vector per sentence."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(30_522, WIDTH, name="words")(tokens)
        x += nn.Embed(512, WIDTH, name="places")(jnp.arange(tokens.shape[1]))
        stack = nn.scan(
            Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=LAYERS,
        )
        x, _ = stack(name="layers")(nn.LayerNorm(1e-12, name="norm")(x), tokens > 0)
        pooled = x.sum(1, where=tokens[..., None] > 0)
        return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)


def pretrained():
    """The published weights, as `Encoder` names them."""
    saved = load_file(hf_hub_download(NAME, "model.safetensors"))

    def layer(prefix):
        weight = "scale" if "LayerNorm" in prefix else "kernel"
        return {weight: saved[f"{prefix}.weight"].T, "bias": saved[f"{prefix}.bias"]}

    sources = {name: f"attention.self.{name}" for name in ("query", "key", "value")} | {
        "mix": "attention.output.dense",
        "norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "last_norm": "output.LayerNorm",
    }
    layers = [
        {name: layer(f"encoder.layer.{depth}.{source}") for name, source in sources.items()}
        for depth in range(LAYERS)
    ]
    words, places, kinds = (
        saved[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    params = {
        "words": {"embedding": words},
        "places": {"embedding": places + kinds[0]},
        "norm": layer("embeddings.LayerNorm"),
        "layers": jax.tree.map(lambda *each: np.stack(each), *layers),
    }
    return jax.device_put({"params": params})


def sentences():
    """The sentences of Python's language reference, which comes with Python, in a fixed shuffle."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,;:'’\"()*-]{30,250}\.(?= )", text)))
    return np.random.default_rng(0).permutation(found).tolist()


def tokenize(texts, length=32):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=length)
    return np.array(encoded.input_ids)
