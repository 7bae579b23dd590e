"""The releases of torch_npu, by which an entry says since when its call exists."""

from __future__ import annotations

from pytest_fusionscope.catalogue.snippets import Release

# The vendor's releases, the oldest first, each with the wheel of the newest torch that it was first made for.
# A release also has wheels for older torches, such as 2.7.1.post2 for 7.3.0: docs/operators.md lists them.
WHEELS = {
    "6.0.0": "2.4.0.post2",
    "7.0.0": "2.5.1",
    "7.1.0": "2.6.0",
    "7.2.0": "2.7.1",
    "7.3.0": "2.9.0",
    "26.0.0": "2.10.0",
    "26.1.0": "2.11.0",
}


def release(number: str) -> Release:
    """6.0.0 is the oldest that we looked at."""
    return Release(
        list(WHEELS).index(number), number, f"torch_npu {WHEELS[number]} (Ascend's release {number})"
    )
