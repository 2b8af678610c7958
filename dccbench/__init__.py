"""A reproducibility benchmark for "Dynamic Circular Convolution for Image Classification"."""

__version__ = "0.1.0"
