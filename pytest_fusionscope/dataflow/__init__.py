"""Which kernel feeds which, and on what evidence."""
