"""What a kernel's name says: its operator, and the call that launched it."""

from __future__ import annotations

import re

from pytest_fusionscope.backends.ascend.fused_names import fused_parts
from pytest_fusionscope.capture.backend import Launch
from pytest_fusionscope.catalogue.operators import listed_family

_BINARY_NAME = re.compile(r"([A-Z][A-Za-z0-9]*)_(?:[0-9a-f]{32}|(?:ND|NZ)_)")
_TILING_KEY = re.compile(r"(?:_\d+)?_mix_ai[cv]$")
_COUNTED = re.compile(r"(?:trans_)?([A-Za-z][A-Za-z0-9]*?)_?\d+")
_COLLECTIVE = re.compile(r"hcom_[A-Za-z]+_?")
_MISSING = frozenset({"", "N/A", "NULL"})
# The conversions that CANN's compiler puts round an operator.
_INSERTED = ("trans_", "TransData")


def launch_of(name: str, op: str) -> Launch:
    """An aclnn call names all its kernels alike: `aclnnAdds_AddAiCore_Add` is one of `Adds`."""
    first, rest = name.rsplit("/", 1)[-1].partition("_")[:2]
    if first.startswith("aclnn") and rest:
        return Launch(first.removeprefix("aclnn"))
    return Launch("", fused_parts(name, op), name.startswith(_INSERTED))


def operator_of(name: str, recorded_type: str = "") -> str:
    """The operator that a kernel runs: its recorded type, or else what its name says."""
    if recorded_type not in _MISSING and recorded_type != name and not recorded_type.isdigit():
        return recorded_type
    if name != recorded_type:  # MindSpore puts the launching operator before a slash
        name = name.rsplit("/", 1)[-1] or name
    if name.startswith("aclnn") and "_" in name:
        return name.rsplit("_", 1)[-1] or name
    if match := _BINARY_NAME.match(name):
        return match[1]
    if match := _COLLECTIVE.match(name):
        return match[0]
    if name.startswith("atomic_memset"):
        return "MemSet"
    if recorded_type == name or (listed_family(name) and not re.search(r"V\d\d+$", name)):
        return _TILING_KEY.sub("", name)
    return _without_counter(name) or _TILING_KEY.sub("", name)


def _without_counter(name: str) -> str | None:
    """`Cast66` gives `Cast`, `GatherV282` gives `GatherV2`, `trans_Cast_5` gives `Cast`."""
    match = _COUNTED.fullmatch(name)
    if not match:
        return None
    op = match[1]
    if op.endswith("V") and (versioned := re.search(re.escape(op) + r"\d", name)):
        op = versioned[0]
    # Digits may belong to a custom kernel's name, so only a CamelCase or known operator loses them.
    return op if op[0].isupper() or listed_family(op) else None
