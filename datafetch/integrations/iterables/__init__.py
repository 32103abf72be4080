"""Record an iterable of batches that is no `DataLoader`, such as a prefetcher or another library's loader."""
