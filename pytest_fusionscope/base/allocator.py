"""The memory allocator of a process that is ours alone."""

# glibc raises its threshold no further than 32 MiB.
_REUSED_BYTES = 31 * 2**20


def reuse_large_blocks() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of mapping each anew.

    A large capture makes hundreds of them, and their page faults cost a sixth of the time.
    """
    bytes(_REUSED_BYTES)
