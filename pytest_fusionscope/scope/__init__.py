"""Find operators in a block's dataflow, and draw candidate units by the rules."""
