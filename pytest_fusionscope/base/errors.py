"""The error that means "cannot run"."""

from pytest_fusionscope.base.text import printable


class FusionscopeError(Exception):
    """Input is missing, unreadable or unusable. The message names the cause and the remedy."""

    def __str__(self) -> str:
        """One line, whatever the names in it hold."""
        return printable(super().__str__())
