"""What is particular to one vendor's devices."""
