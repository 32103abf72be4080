"""The `datafetch` command."""
