"""How the core tells an adapter that a long read advances, without printing."""

from collections.abc import Callable

# What is being read, bytes done, bytes in all.
Progress = Callable[[str, int, int], None]


def silent(label: str, done: int, total: int) -> None:
    """Report nothing."""
