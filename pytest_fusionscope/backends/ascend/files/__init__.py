"""Find and read what msprof and the framework profilers write."""
