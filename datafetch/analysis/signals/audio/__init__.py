"""Measurements of waveforms and sound files."""
