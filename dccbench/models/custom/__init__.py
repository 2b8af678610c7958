"""A researcher's own mixer or network."""
