"""Run the rules over a capture or a scan, and turn their verdicts into findings."""
