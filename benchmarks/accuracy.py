"""Writes the table of the determinants' float32 errors: `python -m benchmarks.accuracy`."""

import itertools

import jax
import numpy as np

import jaxmask as jm
from benchmarks.report import TABLES
from tests.diversity.reference import collapsed, log_det_and_gradient, relative_error

GAPS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-6)
SHAPES = ("pairs", "clusters", "whole", "nested")
KERNELS = {
    "Inverse, Euclidean (the default)": jm.InverseKernel(),
    "Exponential, Euclidean": jm.ExponentialKernel(),
    "Inverse, Manhattan": jm.InverseKernel("manhattan"),
    "Exponential, Manhattan": jm.ExponentialKernel("manhattan"),
    "Inverse, squared Euclidean": jm.InverseKernel("sqeuclidean"),
    "Gaussian": jm.ExponentialKernel("sqeuclidean"),
    "Inverse, cosine distance": jm.InverseKernel("cosine"),
    "`CosineKernel`": jm.CosineKernel(),
    "The default, as your own function": lambda x, y: jm.InverseKernel()(x),
}


def exact(x, kernel):
    """The value and gradient from closed forms in NumPy's float64."""
    if not isinstance(kernel, jm.InverseKernel | jm.ExponentialKernel | jm.CosineKernel):
        kernel = jm.InverseKernel()
    if getattr(kernel, "metric", "cosine") != "cosine":
        return log_det_and_gradient(x, kernel)
    lengths = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)
    unit = x / lengths
    if isinstance(kernel, jm.CosineKernel):
        value, gradient = 2 * np.log(np.linalg.svdvals(unit)).sum(), 2 * np.linalg.pinv(unit).T
    else:  # the cosine distance is half the squared distance of the directions
        value, gradient = log_det_and_gradient(unit, jm.InverseKernel("sqeuclidean", scale=2.0))
    return value, (gradient - unit * (gradient * unit).sum(1, keepdims=True)) / lengths


def cell(kernel, gap):
    errors = []
    for shape, seed in itertools.product(SHAPES, range(2)):
        x = collapsed(shape, gap, n=100, d=128, seed=seed)
        value, gradient = jax.value_and_grad(jm.log_dpp_diversity)(x, kernel=kernel)
        if value == -np.inf:
            return "singular"
        expected, expected_gradient = exact(x, kernel)
        errors.append((abs(float(value) - expected), relative_error(gradient, expected_gradient)))
    return " / ".join(f"{worst:.0e}".replace("e-0", "e-") for worst in np.max(errors, axis=0))


lines = [
    "# Accuracy of the determinants",
    "",
    "Written by `python -m benchmarks.accuracy`. Each cell is the error of `log_dpp_diversity` in",
    "float32 against float64: absolute in the value / relative in the gradient. It is the worst",
    "over sets of 100 standard normal samples with 128 features, collapsed to the given gap in",
    "pairs, clusters, nested clusters and as a whole. `singular` means that some set gave `-inf`.",
    "At the smallest gap, squared and cosine distances are close to float64's own rounding.",
    "",
    f"| Kernel | {' | '.join(f'Gap {gap:.0e}'.replace('e-0', 'e-') for gap in GAPS)} |",
    "|---" * (len(GAPS) + 1) + "|",
    *(
        f"| {name} | {' | '.join(cell(kernel, gap) for gap in GAPS)} |"
        for name, kernel in KERNELS.items()
    ),
]
print(*lines, sep="\n")
(TABLES / "accuracy.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
