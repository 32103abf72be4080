"""A loader's workers: set them up, watch them, and replace those that die during a scan."""
