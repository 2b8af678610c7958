"""Suite, model and cluster files, read into frozen and validated specs."""
