"""Determinantal diversity."""
