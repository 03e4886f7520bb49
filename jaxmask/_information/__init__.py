"""Mutual information, distortion, and the trade between them."""
