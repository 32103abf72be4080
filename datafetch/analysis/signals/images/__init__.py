"""Measurements of images, masks and boxes, and of what steps do to their numbers."""
