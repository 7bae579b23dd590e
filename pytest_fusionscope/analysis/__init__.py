"""From a capture to its tables, and a table checked against its capture."""
