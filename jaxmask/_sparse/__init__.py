"""Partly trainable and block-sparse parameters."""
