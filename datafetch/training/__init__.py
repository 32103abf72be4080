"""Follow a training run: its steps, its losses, and the batches that they came from."""
