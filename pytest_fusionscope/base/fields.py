"""What every result is made of. docs/reports.md says what the fields in the JSON mean."""

from __future__ import annotations

from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")
NEVER_IN_JSON, IN_JSON_IF_SET = "never in JSON", "in JSON if set"
NotInJson = Annotated[T, NEVER_IN_JSON]
# Left out of the JSON where it is None.
InJsonIfSet = Annotated[T, IN_JSON_IF_SET]


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """A plain value. It holds no part of the capture, so it outlives it and can go to another process."""
