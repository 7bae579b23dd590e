"""Judge fusions that were built."""
