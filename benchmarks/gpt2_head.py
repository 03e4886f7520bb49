"""`linear_cross_entropy` beside PyTorch on a real head: `python -m benchmarks.gpt2_head`.

It needs `transformers` and the `parity` extra, and downloads distilbert/distilgpt2.
"""

from pathlib import Path

import jax
import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxmask as jm
from jaxmask._ops.examples import largest_error

MODEL = "distilbert/distilgpt2"
ROWS, LENGTH, IGNORED = 4, 512, -100


def packed(tokenizer):
    """The licence's paragraphs, packed into rows. Two thirds of each count as its prompt."""
    paragraphs = (Path(__file__).parent.parent / "LICENSE").read_text("utf-8").split("\n\n")
    inputs, labels, segments = (np.full((ROWS, LENGTH), fill) for fill in (0, IGNORED, -1))
    row = start = document = 0
    for paragraph in paragraphs:
        ids = [*tokenizer(" ".join(paragraph.split())).input_ids, tokenizer.eos_token_id]
        length = len(ids) - 1
        if start + length > LENGTH:
            row, start, document = row + 1, 0, 0
        if row == ROWS:
            break
        place = row, slice(start, start + length)
        inputs[place], segments[place] = ids[:-1], document
        labels[place] = np.where(np.arange(length) < 2 * length // 3, IGNORED, ids[1:])
        start, document = start + length, document + 1
    return inputs, labels, segments


def in_torch(hidden, table, labels, segments, dtype):
    """The mean, and the summed squares of the documents' means, each with its gradients."""
    hidden, table = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in (hidden, table))
    kept = labels != IGNORED
    losses = functional.linear_cross_entropy(
        hidden[kept], table, torch.tensor(labels[kept]), reduction="none"
    )
    documents = (segments + LENGTH * np.arange(ROWS)[:, None])[kept]
    squares = sum(losses[documents == each].mean() ** 2 for each in np.unique(documents))
    return [
        (loss.item(), torch.autograd.grad(loss, (hidden, table), retain_graph=True))
        for loss in (losses.mean(), squares)
    ]


def in_jax(hidden, table, labels, segments):
    def squares(*batch):
        options = {"segments": segments, "num_segments": segments.max() + 1, "reduce_axis": 1}
        return (jm.linear_cross_entropy(*batch, **options) ** 2).sum()

    hidden = np.where(labels[..., None] == IGNORED, np.nan, hidden)
    losses = jm.linear_cross_entropy, squares
    return [jax.value_and_grad(loss, (0, 1))(hidden, table, labels) for loss in losses]


def main():
    inputs, labels, segments = packed(AutoTokenizer.from_pretrained(MODEL))
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    hidden = model.transformer(torch.tensor(inputs)).last_hidden_state.numpy()
    batch = hidden, model.lm_head.weight.numpy(), labels, segments
    exact = in_torch(*batch, torch.float64)
    print(f"{(labels != IGNORED).sum()} of {labels.size} tokens kept; loss {exact[0][0]:.6f}")
    print("Largest error against PyTorch in float64, in the value and the gradients:")
    for name, results in (
        ("jaxmask", in_jax(*batch)),
        ("PyTorch", in_torch(*batch, torch.float32)),
    ):
        for kind, got, wanted in zip(("mean", "per document"), results, exact, strict=True):
            errors = (f"{largest_error(*pair):.0e}" for pair in zip(got, wanted, strict=True))
            print(f"  {name}, {kind}:", *errors)


if __name__ == "__main__":
    main()
