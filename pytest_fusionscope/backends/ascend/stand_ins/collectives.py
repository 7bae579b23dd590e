"""MatMuls fused with a collective.

`hcom` names an HCCL group, and there is none here, so these use torch.distributed's default group. Where that
is not set up, an all-reduce has one rank, and the others act as if `world_size` ranks held the same tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import leave_out, plus, times
from pytest_fusionscope.backends.ascend.stand_ins.quant_matmuls import (
    integer_product,
    require_inner_match,
    require_int8,
    require_unpacked,
    scaled_product,
    widen_weight,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    has_values,
    require,
    require_dtype,
    stand_in,
)


def _communicates(tensor: Tensor) -> bool:
    return bool(has_values(tensor) and distributed.is_available() and distributed.is_initialized())


def _summed(values: Tensor, world_size: int) -> Tensor:
    if not _communicates(values):
        return values * world_size
    values = values.contiguous()
    distributed.all_reduce(values)
    return values


def _gathered(rows: Tensor, world_size: int) -> Tensor:
    if not _communicates(rows):
        return rows.repeat(world_size, 1)
    # Every backend carries fp32, and it holds 16-bit and int8 values exactly.
    wide = rows.float().contiguous()
    parts = [torch.empty_like(wide) for _ in range(world_size)]
    distributed.all_gather(parts, wide)
    return torch.cat(parts).to(rows.dtype)


@stand_in(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, "
    "Tensor? dequant_scale=None, Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, "
    "Tensor? comm_quant_scale_2=None, int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, "
    "int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None, "
    "int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor"
)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str,
    bias: Tensor | None,
    antiquant_scale: Tensor | None,
    antiquant_offset: Tensor | None,
    x3: Tensor | None,
    dequant_scale: Tensor | None,
    pertoken_scale: Tensor | None,
    antiquant_group_size: int,
    comm_turn: int,
    comm_quant_mode: int,
    comm_mode: str | None,
    **other_formats: Any,
) -> Tensor:
    """`bias` and `x3` are added before the reduction, so the result holds them once for every rank."""
    leave_out(**other_formats, comm_quant_mode=comm_quant_mode or None)
    require(reduce_op == "sum" and comm_turn == 0, "only reduce_op='sum' and comm_turn=0 are supported")
    require(x1.dim() in (2, 3) and x2.dim() == 2, "x1 must have 2 or 3 dimensions, and x2 must have 2")
    require_inner_match(x1, x2)
    require(bias is None or bias.shape == x2.shape[1:], "bias must hold one value for each column")
    rows = x1.flatten(0, -2)
    if x1.dtype in FLOATS:
        require_dtype(HALVES, x1=x1)
        require_dtype(
            (x1.dtype,), bias=bias, antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset
        )
        require(
            dequant_scale is None and pertoken_scale is None,
            "dequant_scale and pertoken_scale need an int8 x1",
        )
        dtype = x1.dtype
        if antiquant_scale is None:
            require_dtype((dtype,), x2=x2)
            require(antiquant_offset is None, "antiquant_offset needs antiquant_scale")
            weight = x2.float()
        else:
            require_int8(x2=x2)
            weight = widen_weight(x2, antiquant_scale, antiquant_offset, antiquant_group_size)
        y = plus(rows.float() @ weight, bias)
    else:
        require_int8(x1=x1, x2=x2)
        require_unpacked(dequant_scale)
        require_dtype((torch.int32,), bias=bias)
        require_dtype((torch.float32,), pertoken_scale=pertoken_scale)
        require(
            antiquant_scale is None and antiquant_offset is None,
            "an int8 x1 takes no antiquant_scale or antiquant_offset",
        )
        require(
            pertoken_scale is None or pertoken_scale.shape == rows.shape[:1],
            "pertoken_scale must hold one value for each token",
        )
        in_bfloat = dequant_scale is not None and dequant_scale.dtype == torch.bfloat16
        require(
            in_bfloat or (dequant_scale is not None and pertoken_scale is not None),
            "an int8 x1 needs a bfloat16 dequant_scale, or a float32 one with pertoken_scale",
        )
        dtype = torch.bfloat16 if in_bfloat else torch.float16
        y = scaled_product(rows, x2, dequant_scale, pertoken_scale, bias)
    y = y.reshape(*x1.shape[:-1], x2.shape[1])
    require_dtype((dtype,), x3=x3)
    require(x3 is None or x3.shape == y.shape, "x3 must have the result's shape")
    return _summed(plus(y, x3), 1).to(dtype)


def _check_sharded(
    x1: Tensor,
    x2: Tensor,
    world_size: int,
    *,
    bias: Tensor | None,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    comm_turn: int,
    output_dtype: torch.dtype | None,
    comm_mode: str | None,
) -> torch.dtype:
    """What the reduce-scatter and the all-gather both refuse. Returns the result's dtype."""
    # The vendor refuses a world of one too. It passes here so that a single process can try a call.
    require(world_size in (1, 2, 4, 8, 16, 32), "world_size must be 2, 4, 8, 16 or 32")
    if _communicates(x1):
        require(
            world_size == distributed.get_world_size(),
            "world_size must be the size of the default process group",
        )
    require(comm_turn == 0, "comm_turn must be 0")
    require(x1.dim() == x2.dim() == 2, "the operands must have 2 dimensions")
    require_inner_match(x1, x2)
    require(256 <= len(x2) < 65535, "K must be at least 256, and under 65535")
    require_dtype((x1.dtype,), x2=x2, bias=bias)
    if bias is not None and has_values(bias):
        require(not bias.any(), "a bias that is not zero is not supported")
    if x2_scale is None:
        require_dtype(HALVES, self=x1)
        require(x1_scale is None, "x1_scale needs x2_scale")
        return x1.dtype
    require(comm_mode == "aiv", "scales need comm_mode='aiv'")
    require_int8(self=x1)
    require_unpacked(x2_scale)
    require_dtype((torch.float32,), x1_scale=x1_scale, x2_scale=x2_scale)
    require(x2_scale.shape == (1, x2.shape[1]), "x2_scale must have shape [1, N]")
    require(x1_scale is None or x1_scale.shape == (len(x1), 1), "x1_scale must have shape [M, 1]")
    return output_dtype or torch.bfloat16


def _product(x1: Tensor, x2: Tensor, x1_scale: Tensor | None, x2_scale: Tensor | None) -> Tensor:
    if x2_scale is None:
        return x1.float() @ x2.float()
    return times(times(integer_product(x1, x2).float(), x2_scale), x1_scale)


@stand_in(
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum', "
    "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int comm_turn=0, "
    "ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor"
)
def npu_mm_reduce_scatter_base(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, reduce_op: str, **options: Any
) -> Tensor:
    dtype = _check_sharded(x1, x2, world_size, **options)
    require(reduce_op == "sum", "reduce_op must be 'sum'")
    require(len(x1) % world_size == 0, "world_size must divide the number of rows")
    # Gloo has no reduce-scatter in older releases of torch.
    total = _summed(_product(x1, x2, options["x1_scale"], options["x2_scale"]), world_size)
    rank = distributed.get_rank() if _communicates(x1) else 0
    return total.chunk(world_size)[rank].to(dtype)


@stand_in(
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None, "
    "Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool gather_output=True, "
    "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)"
)
def npu_all_gather_base_mm(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    gather_index: int,
    gather_output: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    dtype = _check_sharded(x1, x2, world_size, **options)
    require(gather_index == 0, "gather_index must be 0")
    require(gather_output or options["comm_mode"] != "aiv", "comm_mode='aiv' needs gather_output=True")
    rows = _gathered(x1, world_size)
    row_scale = None if options["x1_scale"] is None else _gathered(options["x1_scale"], world_size)
    y = _product(rows, x2, row_scale, options["x2_scale"]).to(dtype)
    return y, rows if gather_output else x1.new_empty(0)
