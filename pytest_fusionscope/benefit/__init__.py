"""Price candidates and choose the plan."""
