"""Find, read and qualify profiler captures, and cut them into blocks."""
