"""Measurements of token sequences."""
