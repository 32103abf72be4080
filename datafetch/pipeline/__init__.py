"""Classes for declaring an input pipeline. They succeed Lightning Flash's data API."""
