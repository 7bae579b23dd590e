"""The error that means "cannot run"."""


class FusionscopeError(Exception):
    """Input is missing, unreadable or unusable. The message names the cause and the remedy."""
