"""Show a user's mistake as its message alone, without this package's traceback."""

from __future__ import annotations

from types import TracebackType

import pytest

from pytest_fusionscope.base.errors import FusionscopeError


class as_failure:
    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, FusionscopeError):
            raise pytest.fail.Exception(str(error), pytrace=False) from None
