"""Refuse deeply nested JSON as it streams by. The parser's memory grows with the square of the depth."""

from __future__ import annotations

from typing import IO

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError

MAX_DEPTH = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class DepthLimited:
    def __init__(self, content: IO[bytes], name: str) -> None:
        self._content, self._name = content, name
        self._depth, self._in_string, self._open_escape = 0, False, b""

    def read(self, size: int) -> bytes:
        data = self._content.read(size)
        plain = (self._open_escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if plain.endswith(b"\\") else b""
        marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
        if len(marks):
            in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
            depths = self._depth + np.cumsum(_STEPS[marks] * ~in_string)
            if depths.max() > MAX_DEPTH:
                raise FusionscopeError(f"{self._name} is nested past the limit of {MAX_DEPTH} levels")
            self._depth, self._in_string = int(depths[-1]), bool(in_string[-1])
        return data
