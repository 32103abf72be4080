"""Decide what the fields of a sample are, such as an image, token ids or the name of a patient."""
