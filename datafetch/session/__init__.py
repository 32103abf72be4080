"""One fetcher's recording, in the process that consumes the batches: what to ask for, and where it is kept."""
