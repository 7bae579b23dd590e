"""True dataflow, from one recorded step of the user's model. Only `mode` and what it imports need torch."""
