"""Comparisons with PyTorch and each field's own library. They need the `parity` extra."""
