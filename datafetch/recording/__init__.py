"""Make the records of a batch, and keep the state of a run."""
