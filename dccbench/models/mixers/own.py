from dccbench.models.custom.builder import naming_the_line

__all__ = ["naming_the_line"]
