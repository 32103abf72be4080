"""The checks, a file for each family. `docs/findings.md` explains each code."""
