"""Find the ops of a pipeline, and intercept their calls."""
