"""Read what a model expects of its batches, without running or changing it. A file for each model library."""
