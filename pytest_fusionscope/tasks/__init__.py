"""A plan's item as a program. The names in `__all__` are those that a task's file imports."""

from pytest_fusionscope.tasks.cases import Case, Input
from pytest_fusionscope.tasks.contents import Band, Constant, Counts, Integers, Mask, Normal, Positive, Twice
from pytest_fusionscope.tasks.preparing import holding, once

__all__ = [
    "Band",
    "Case",
    "Constant",
    "Counts",
    "Input",
    "Integers",
    "Mask",
    "Normal",
    "Positive",
    "Twice",
    "holding",
    "once",
]
