"""Soft argmin and soft argmax."""
