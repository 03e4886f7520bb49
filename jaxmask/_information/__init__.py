"""Mutual information, distortion, and the trade between them."""

from jaxmask._information.loss import rate_distortion_loss
from jaxmask._information.measures import expected_distortion, mutual_information
from jaxmask._information.solver import RateDistortion, solve_rate_distortion

__all__ = [
    "RateDistortion",
    "expected_distortion",
    "mutual_information",
    "rate_distortion_loss",
    "solve_rate_distortion",
]
