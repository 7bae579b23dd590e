"""Pipe counters of the core that ran each kernel, the same for split and unified cores."""

from __future__ import annotations

import numpy as np

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.capture.counters import Counters
from pytest_fusionscope.capture.table import Floats, Integers, KernelTable, Mask

# Core time assumes full waves of blocks, so it can approach twice the duration on a sound row.
_MAX_CORE_TIME_FACTOR = 2.0
_CORE_TIME_SLACK_US = 2.0
_MAX_RATIO = 1.1
_MAX_UTILIZATION_PCT = 200.0


def impossible_rows(table: KernelTable) -> Mask:
    limit_us = table.number("duration_us") * _MAX_CORE_TIME_FACTOR + _CORE_TIME_SLACK_US
    limits: dict[str, Floats | float] = {
        "aic_time_us": limit_us,
        "aiv_time_us": limit_us,
        "cube_utilization": _MAX_UTILIZATION_PCT,
        "aic_cycles": 1e18,
        "aiv_cycles": 1e18,
        **dict.fromkeys(columns.RATIO_COLUMNS, _MAX_RATIO),
    }
    impossible = np.zeros(len(table), bool)
    for column, values in table.numbers.items():
        if column in limits:
            impossible |= (values < 0) | (values > limits[column])
    return impossible


def counters_at(table: KernelTable, impossible: Mask, rows: Integers) -> Counters:
    def at(*names: str) -> Floats:
        return table.number(*names)[rows]

    duration = at("duration_us")
    mac, vec = at("aic_mac_ratio", "mac_ratio"), at("aiv_vec_ratio", "vec_ratio")
    cube_load, vector_load = at("aic_mte2_ratio", "mte2_ratio"), at("aiv_mte2_ratio", "mte2_ratio")
    vector_store = at("aiv_mte3_ratio", "mte3_ratio")
    vector_ran = (vec > 0) | (vector_load > 0) | (vector_store > 0)
    if "mte2_ratio" in table.numbers:
        on_cube = mac > 0
    else:
        core = table.text("core")
        vector_leads = core.take(rows).where(label == "MIX_AIV" for label in core.values) & (vec >= mac)
        on_cube = ((mac > 0) | (cube_load > 0)) & ~(vector_ran & vector_leads)
    unknown = impossible[rows] | ~(on_cube | vector_ran | (at("aiv_scalar_ratio", "scalar_ratio") > 0))

    def pick(cube: Floats, vector: Floats) -> Floats:
        return np.where(unknown, np.nan, np.where(on_cube, cube, vector))

    def or_duration(core_us: Floats) -> Floats:
        return np.where(core_us > 0, core_us, duration)

    vector_us = or_duration(at("aiv_time_us", "aic_time_us"))
    vector_cycles = at("aiv_cycles", "aic_cycles")
    cube_store = at("aic_fixpipe_ratio", "aic_mte3_ratio", "mte3_ratio", "aiv_mte3_ratio")
    # The other kind of core may be N/A on a kernel that never used it.
    return Counters(
        on_cube=on_cube,
        duration_us=duration,
        core_us=pick(or_duration(at("aic_time_us")), vector_us),
        cycles=pick(at("aic_cycles"), vector_cycles),
        vec_core_us=vector_us,
        vec_cycles=vector_cycles,
        vec=pick(np.nan_to_num(vec), vec),
        mac=pick(mac, np.nan_to_num(mac)),
        load=pick(cube_load, vector_load),
        store=pick(cube_store, vector_store),
        scalar=pick(at("aic_scalar_ratio", "scalar_ratio"), at("aiv_scalar_ratio", "scalar_ratio")),
    )
