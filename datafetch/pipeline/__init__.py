"""A declared input pipeline: the successor of Lightning Flash's data API."""
