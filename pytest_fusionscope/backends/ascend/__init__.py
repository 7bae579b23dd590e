"""Ascend NPUs. Only `stand_ins` needs torch."""
