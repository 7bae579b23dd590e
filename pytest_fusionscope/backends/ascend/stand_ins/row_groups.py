"""Group lists, which say how many consecutive rows belong to each expert."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import has_values, require

# The values of `group_list_type`.
RUNNING_SUMS, COUNTS = 0, 1


def group_ends(group_list: Tensor, list_type: int, rows: int) -> Tensor:
    """The row after each group's last. The groups may stop short of `rows`."""
    require(list_type in (RUNNING_SUMS, COUNTS), "group_list_type must be 0 (running sums) or 1 (counts)")
    require(group_list.dim() == 1 and len(group_list) > 0, "the group list must be a vector")
    ends = group_list.cumsum(0) if list_type == COUNTS else group_list
    if has_values(ends):
        ordered = ends[0] >= 0 and (ends.diff() >= 0).all()
        require(ordered, "a group has a negative size; are counts being read as running sums?")
        require(
            ends[-1] <= rows,
            f"the groups hold {int(ends[-1])} rows of {rows}; are running sums being read as counts?",
        )
    return ends


def group_slices(ends: Tensor) -> list[slice]:
    """Each group's rows. Where `ends` has no values every group is empty, which keeps shapes right."""
    stops = ends.tolist() if has_values(ends) else [0] * len(ends)
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def for_each_row(table: Tensor | None, ends: Tensor | None, rows: int) -> Tensor | None:
    """From a table with an entry for each group, the entry of each row. A row in no group gets NaN."""
    if table is None:
        return None
    if ends is None:
        return table.float().reshape(1, -1)
    require(len(table) == len(ends), f"a table has {len(table)} entries for {len(ends)} groups")
    table = table.float().reshape(len(ends), -1)
    group = (torch.arange(rows, device=ends.device)[:, None] >= ends).sum(1)
    return torch.cat([table, table.new_full((1, table.shape[1]), torch.nan)])[group]
