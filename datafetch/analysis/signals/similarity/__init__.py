"""Find samples that are equal or nearly so."""
