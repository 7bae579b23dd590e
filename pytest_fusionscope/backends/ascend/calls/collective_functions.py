"""Backward passes for the MatMuls that hold a collective, none of which has a derivative of its own.

They follow Megatron: all ranks compute one loss, so the gradient of a tensor that every rank holds is the
same on each, and is not summed again.
"""

ALL_REDUCE = '''\
class MatmulAllReduce(torch.autograd.Function):
    """Megatron's RowParallelLinear: every rank gets the same gradient, so backward has no collective."""

    @staticmethod
    def forward(ctx, x, weight, bias, hcom):
        ctx.save_for_backward(x, weight)
        return torch_npu.npu_mm_all_reduce_base(x, weight.t(), hcom, bias=bias)

    @staticmethod
    def backward(ctx, y_grad):
        x, weight = ctx.saved_tensors
        bias_grad = y_grad.sum(0) if ctx.needs_input_grad[2] else None
        return y_grad @ weight, y_grad.t() @ x, bias_grad, None'''

REDUCE_SCATTER = '''\
class MatmulReduceScatter(torch.autograd.Function):
    """Megatron's RowParallelLinear with sequence parallelism: backward gathers the gradient."""

    @staticmethod
    def forward(ctx, x, weight, group, hcom):
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.hcom = group, hcom
        return torch_npu.npu_mm_reduce_scatter_base(x, weight.t(), hcom, group.size())

    @staticmethod
    def backward(ctx, y_grad):
        x, weight = ctx.saved_tensors
        x_grad, gathered = torch_npu.npu_all_gather_base_mm(
            y_grad.contiguous(), weight, ctx.hcom, ctx.group.size()
        )
        return x_grad, gathered.t() @ x, None, None'''

ALL_GATHER = '''\
class AllGatherMatmul(torch.autograd.Function):
    """Megatron's ColumnParallelLinear with sequence parallelism: it keeps the shard, and gathers it again."""

    @staticmethod
    def forward(ctx, shard, weight, group, hcom):
        ctx.save_for_backward(shard, weight)
        ctx.group, ctx.hcom = group, hcom
        return torch_npu.npu_all_gather_base_mm(shard, weight.t(), hcom, group.size())[0]

    @staticmethod
    def backward(ctx, y_grad):
        shard, weight = ctx.saved_tensors
        gathered = shard.new_empty(len(y_grad), shard.shape[1])
        torch.distributed.all_gather_into_tensor(gathered, shard.contiguous(), group=ctx.group)
        shard_grad = torch_npu.npu_mm_reduce_scatter_base(
            y_grad.contiguous(), weight, ctx.hcom, ctx.group.size()
        )
        return shard_grad, y_grad.t() @ gathered, None, None'''
