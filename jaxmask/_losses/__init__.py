"""Nonzero-mean and masked losses."""
