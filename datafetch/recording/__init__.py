"""Make the records of one batch, in the process that makes the batch."""
