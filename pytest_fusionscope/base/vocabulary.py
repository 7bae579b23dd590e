"""The closed sets of words that analyses use. Each member equals, and prints as, its value."""

from __future__ import annotations

from enum import Enum


class TextEnum(str, Enum):
    """`enum.StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]
    __repr__ = str.__repr__


class OpFamily(TextEnum):
    ATTENTION = "attention"
    MATMUL = "matmul"
    CONV = "conv"
    NORM = "norm"
    ROPE = "rope"
    ACTIVATION = "activation"
    ELEMENTWISE = "elementwise"
    QUANTISE = "quantise"
    LAYOUT = "layout"
    SLICE = "slice"
    ASSEMBLE = "assemble"
    FILL = "fill"
    REDUCTION = "reduction"
    SOFTMAX = "softmax"
    POOL = "pool"
    GATHER = "gather"
    SCATTER = "scatter"
    # Computes and communicates in one kernel: its duration includes waiting for peers.
    FUSED_COMMUNICATION = "fused-communication"
    # Already fused, and not open to further members.
    FUSED = "fused"
    OTHER = "other"
    COMMUNICATION = "communication"
    UNKNOWN = "unknown"


class StallKind(TextEnum):
    IDLE = "idle"
    WAIT = "wait"
    CPU_FALLBACK = "cpu-fallback"


class Evidence(TextEnum):
    """What shows that one kernel feeds another, from the strongest to the weakest."""

    DECLARED = "declared"
    RECORDED = "recorded"
    CODE = "code"
    CALL = "call"
    SHAPE = "shape"
    ORDER = "order"


class Chip(TextEnum):
    ASCEND_910A = "910A"
    ASCEND_310P = "310P"
    ASCEND_310B = "310B"
    A2 = "A2"
    A3 = "A3"
    ASCEND_950 = "950"


class Bound(TextEnum):
    """What takes most of a step."""

    DEVICE = "device"
    HOST = "host"
    COMMUNICATION = "communication"


class ItemKind(TextEnum):
    """What an item of the plan asks of the engineer."""

    REMOVE = "remove"
    CALL = "call"
    BUILD = "build"


class Rule(TextEnum):
    """The rule that drew a unit, by its number in docs/method.md."""

    REJOINED = "1"
    VECTOR = "3"
    CUBE_WITH_SMALL_EPILOGUE = "4a"
    CUBE_WITH_LARGE_EPILOGUE = "4b"
    MERGE = "5"
    DECLARED = "declared"


class RefusalCode(TextEnum):
    # It cannot be built.
    CROSSES_ATTENTION = "crosses-attention"
    CROSSES_COMMUNICATION = "crosses-communication"
    TWO_CUBES = "two-cubes"
    NOT_CONVEX = "not-convex"
    TOO_LONG = "too-long"
    EPILOGUE_STOPS = "epilogue-stops"
    # The evidence is missing or says otherwise.
    NO_LINK = "no-link"
    WEAK_LINK = "weak-link"
    CODE_OVERRULES = "code-overrules"
    UNKNOWN_OPERATOR = "unknown-operator"
    NO_COUNTERS = "no-counters"
    UNANCHORED = "unanchored"
    # It would not pay.
    VECTOR_SATURATED = "vector-saturated"
    AT_BANDWIDTH_FLOOR = "at-bandwidth-floor"
    BELOW_SHARE = "below-share"
    INDISTINGUISHABLE = "indistinguishable"
    RIVAL = "rival"
