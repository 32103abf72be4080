"""Notice a run that stalls, and workers that die or grow, from beside the loop."""
