"""Load the authors' published weights, or a finished run's, into a built model."""

from dccbench.models.weights.load import build_with_checkpoint, load_checkpoint

__all__ = ["build_with_checkpoint", "load_checkpoint"]
