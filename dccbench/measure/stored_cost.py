"""Use a stored count where there is one, since counting every table's models takes a while."""

from collections.abc import Sequence

from dccbench.measure.cost import profile_model
from dccbench.records.costs import ModelCost, find_cost
from dccbench.spec.model import load_model


def stored_or_counted(costs: Sequence[ModelCost], model: str, image_size: int, classes: int) -> ModelCost:
    spec = load_model(model, image_size)
    return find_cost(costs, spec, image_size, classes) or profile_model(spec, image_size, classes)
