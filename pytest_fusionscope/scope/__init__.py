"""Link a block's kernels and draw candidate units."""
