"""Make a recorded sample or step again."""
