"""The HTML report, with its pictures and plots."""
