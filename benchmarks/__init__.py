"""`python -m benchmarks [PART ...]`. `docs/performance.md` has the method and the figures."""
