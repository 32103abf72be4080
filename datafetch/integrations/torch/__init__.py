"""torch's `DataLoader`, its iterators and its workers."""
