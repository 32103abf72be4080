"""The capture file. `docs/file-format.md` describes it."""
