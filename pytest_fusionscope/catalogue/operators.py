"""What the vocabulary says of an operator."""

from __future__ import annotations

import re
from functools import lru_cache

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.kernel_types import LISTED, UNLISTED, Entry
from pytest_fusionscope.catalogue.naming_rules import CUSTOM_NAME, NAMING_RULES

# The families that an extension may name.
FAMILY_NAMES = tuple(family for family in OpFamily if family is not OpFamily.UNKNOWN)

CUBE_FAMILIES = frozenset({OpFamily.MATMUL, OpFamily.CONV})
SOFT_ANCHORS = frozenset({OpFamily.NORM, OpFamily.ROPE})
# No unit holds or crosses these.
HARD_ANCHORS = frozenset({OpFamily.ATTENTION, OpFamily.FUSED_COMMUNICATION})
# What a Cube may take without a catalogue pattern (rule 4c).
EPILOGUE_FAMILIES = frozenset({OpFamily.ELEMENTWISE, OpFamily.ACTIVATION, OpFamily.LAYOUT, OpFamily.QUANTISE})
VECTOR_FAMILIES = (
    EPILOGUE_FAMILIES
    | SOFT_ANCHORS
    | {OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL, OpFamily.REDUCTION, OpFamily.SOFTMAX}
)

_ALREADY_FUSED = (
    r"(multi)?add(rms|layer)norm|\w*norm\w*quant|groupnorms|\w*swiglu|geglu|gelu(mul|quant)|silumul|ffn$"
    r"|fused\w*matmul|groupedmatmul."
)
_VERSION = re.compile(r"(?<=[a-z0-9])(?:V\d+)?(?:(?<![123])D|(?<=V\d)D)?$")
_ATB_AFFIXES = re.compile(r"^Atb(?=[A-Z])|(?<=.)(?:Forward)?(?:BF16|F16|F32)?(?:Tactic|Kernel)(?:V\d+)?$")
# A compiler may give each generated kernel a name of its own, and every pass reads them all.
_NAMES_REMEMBERED = 2**19


@lru_cache(maxsize=_NAMES_REMEMBERED)
def stem(op: str) -> str:
    """`InplaceAddRmsNorm` gives `addrmsnorm`; `ConcatD` and `ConcatV2D` give `concat`, as ATB's
    `ConcatF16Kernel` does.
    """
    return _VERSION.sub("", _ATB_AFFIXES.sub("", op)).lower().removeprefix("inplace")


LISTED_TYPES = {
    op: family for family, entries in LISTED.items() for each in entries for op in each.kernel_types
}
_FAMILY_BY_STEM = {stem(op): family for op, family in LISTED_TYPES.items()}
ENTRIES = (*(each for entries in LISTED.values() for each in entries), *UNLISTED)
_ENTRY_BY_STEM = {stem(op): each for each in ENTRIES for op in each.kernel_types}


def entry_of(name: str) -> Entry:
    """By a stem. Of an operator that the vocabulary lacks, only that is known."""
    return _ENTRY_BY_STEM.get(name) or Entry(name)


def takes_a_number(name: str) -> bool:
    """By a stem: it is what the device launches where an operand is a number."""
    return name in map(stem, entry_of(name).with_a_number.split())


def general_name(name: str) -> str:
    """By a stem: `realdiv` and `divs` give `div`, and `square` gives `pow`."""
    entry = entry_of(name)
    return stem(entry.special_case_of or entry.name)


@lru_cache(maxsize=_NAMES_REMEMBERED)
def listed_family(op: str) -> OpFamily | None:
    name = stem(op)
    # The second form covers names whose case hides the version from `stem`, such as `matmulv2`.
    for form in (name, re.sub(r"(v\d+)?(grad|backward)?(v\d+)?$", "", name)):
        if form in _FAMILY_BY_STEM:
            return _FAMILY_BY_STEM[form]
    return None


@lru_cache(maxsize=_NAMES_REMEMBERED)
def family_of(op: str) -> OpFamily:
    """The family that the built-in table or a naming rule gives the operator."""
    lowered = op.lower()
    hinted = (family for family, rule in NAMING_RULES if re.search(rule, lowered))
    return listed_family(op) or next(hinted, OpFamily.UNKNOWN)


def is_custom(op: str, family: OpFamily) -> bool:
    """Whether it may be the user's own kernel, of which we know nothing but its name."""
    if family is OpFamily.FUSED:
        return not listed_family(op) and bool(re.search(CUSTOM_NAME, op.lower()))
    return family is OpFamily.UNKNOWN


@lru_cache(maxsize=4096)
def is_already_fused(op: str, family: OpFamily) -> bool:
    is_fused = family in (OpFamily.FUSED, OpFamily.FUSED_COMMUNICATION)
    return is_fused or bool(re.match(_ALREADY_FUSED, stem(op)))


def is_backward(op: str) -> bool:
    return "Grad" in op or "Backprop" in op or "Backward" in op
