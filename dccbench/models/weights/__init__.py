"""Load the authors' published weights, or a finished run's, into a built model."""

from dccbench.models.weights.load import LoadedCheckpoint, checkpoint_classes, load_checkpoint

__all__ = ["LoadedCheckpoint", "checkpoint_classes", "load_checkpoint"]
