"""Tensor-parallel layers, as Megatron writes them. test_collective_calls.py runs them on two ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import distributed
from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch, weight

RANKS, LENGTH, BATCH = 2, 6, 2
case, near_miss = partial(case, ranks=RANKS), partial(near_miss, ranks=RANKS)


def summed(x):
    distributed.all_reduce(x)
    return x


def gathered(x):
    whole = x.new_empty(RANKS * len(x), *x.shape[1:])
    distributed.all_gather_into_tensor(whole, x.contiguous())
    return whole


def scattered(x):
    part = x.new_empty(len(x) // RANKS, *x.shape[1:])
    distributed.reduce_scatter_tensor(part, x.contiguous())
    return part


def region(forward, backward):
    """One of the functions in Megatron's tensor_parallel/mappings.py."""

    class Region(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Region.apply


reduce_from_ranks = region(summed, lambda grad: grad)
scatter_to_ranks = region(scattered, gathered)
gather_from_ranks = region(gathered, scattered)


@dataclass
class Layer:
    """A step of `run(**tensors)`. A snippet's variables have the names of these tensors."""

    run: Callable
    tensors: dict
    # For a call in the backward pass: the variable that holds the result's gradient. It gives that of x.
    gradient: str = ""

    def __call__(self):
        """A kernel before and a kernel after, as a collective shows no shapes of its own."""
        (name, x), *others = self.tensors.items()
        return self.run(**{name: x * 1}, **dict(others)) * 1


def linear_tensors(name="x", sizes=(256, 288), has_bias=False, dtype=HALF):
    """Each rank has its own."""
    torch.manual_seed(distributed.get_rank())
    tensors = {name: tensor(LENGTH, BATCH, sizes[0], dtype=dtype)}
    tensors["weight"] = weight(*sizes[::-1], dtype=dtype, size=0.1)
    return tensors | ({"bias": weight(sizes[1], dtype=dtype)} if has_bias else {})


_BOTH = {"": {}, "training": {"trains": True, "says": "torch.autograd.Function"}}
_BIASED = {"a bias": {"has_bias": True}, "a bias in training": {"has_bias": True, "trains": True}}


@case("npu_mm_all_reduce_base", "MatMul+AllReduce", each=_BOTH | _BIASED)
def row_parallel(**options):
    def run(x, weight, bias=None):
        return reduce_from_ranks(F.linear(x, weight, bias))

    return Layer(run, linear_tensors(**options))


@case("npu_mm_reduce_scatter_base", "MatMul+ReduceScatter", each=_BOTH)
def row_parallel_over_a_split_sequence(**options):
    def run(x, weight, bias=None):
        return scatter_to_ranks(F.linear(x, weight, bias))

    return Layer(run, linear_tensors(**options))


@case("npu_all_gather_base_mm", "AllGather+MatMul", each=_BOTH | _BIASED)
def column_parallel_over_a_split_sequence(**options):
    def run(shard, weight, bias=None):
        return F.linear(gather_from_ranks(shard), weight, bias)

    return Layer(run, linear_tensors("shard", **options))


def as_it_is(x):
    return x


@case(
    "",
    trains=True,
    says="In a backward pass",
    each={
        "all-reduce": {
            "offered": "npu_mm_all_reduce_base",
            "pattern": "MatMul+AllReduce",
            "before": (as_it_is, summed),
        },
        "reduce-scatter": {
            "offered": "npu_mm_reduce_scatter_base",
            "pattern": "MatMul+ReduceScatter",
            "before": (gathered, scattered),
        },
        "all-gather": {
            "offered": "npu_all_gather_base_mm",
            "pattern": "AllGather+MatMul",
            "after": (scattered, gathered),
            "gradient": "shard",
        },
    },
)
def backward_by_hand(before=(as_it_is, as_it_is), after=(as_it_is, as_it_is), gradient="x"):
    """As in Megatron's LinearWithGradAccumulationAndAsyncCommunication. Each pair is forward and backward."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            x = before[0](x)
            ctx.save_for_backward(x, weight)
            return after[0](x @ weight.t())

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad = after[1](grad)
            return before[1](grad @ weight), grad.flatten(0, 1).t() @ x.flatten(0, 1)

    return Layer(lambda x, weight: Linear.apply(x, weight).relu(), linear_tensors(), gradient)


@case(
    "npu_mm_all_reduce_base",
    "MatMul+AllReduce",
    each={
        "": {"says": "scale.to(torch.bfloat16)"},
        "in fp16": {"dtype": torch.float16},
        "a scale in bf16 and a bias": {"scale_dtype": HALF, "bias_dtype": torch.int32},
        "static": {"scale_dtype": HALF, "is_dynamic": False},
        "static in fp16": {"dtype": torch.float16, "is_dynamic": False},
    },
)
def quantised_row_parallel(dtype=HALF, scale_dtype=WIDE, bias_dtype=None, is_dynamic=True):
    """As in vLLM-Ascend's W8A8 layers."""
    torch.manual_seed(distributed.get_rank())
    tensors = {
        name: torch.randint(-100, 100, shape, dtype=torch.int8)
        for name, shape in (("x", (LENGTH * BATCH, 256)), ("weight", (256, 96)))
    }
    tensors["scale"] = constant(96, dtype=scale_dtype, size=1e-3).abs()
    if is_dynamic:
        tensors["pertoken_scale"] = constant(LENGTH * BATCH).abs()
    if bias_dtype:
        tensors["bias"] = constant(96, dtype=bias_dtype, size=5e4)

    def run(x, weight, scale, **further):
        return summed(npu().npu_quant_matmul(x, weight, scale, **further, output_dtype=dtype))

    return Layer(run, tensors)


@near_miss("npu_mm_all_reduce_base", "only an int32 bias")
def quantised_with_a_float_bias():
    return quantised_row_parallel(scale_dtype=HALF, bias_dtype=HALF)


@near_miss(
    "npu_mm_all_reduce_base",
    each={
        "in fp32": {"dtype": WIDE, "pattern": "not fp16 or bf16"},
        "on an A3": {"chip": "A3", "pattern": "the chip is A3"},
    },
)
def row_parallel_beyond_its_limits(**options):
    return row_parallel(**options)


@near_miss("npu_mm_all_reduce_base")
def another_tensor_is_summed():
    def run(x, weight):
        other = x.exp()
        y = F.linear(x, weight)
        summed(other)
        return y

    return Layer(run, linear_tensors())


@near_miss(
    "npu_mm_reduce_scatter_base",
    each={
        "a bias": {"has_bias": True, "pattern": "takes no bias"},
        "K of 128": {"sizes": (128, 288), "pattern": "256 to 65,534"},
        "N of 128 in training": {"sizes": (256, 128), "trains": True, "pattern": "256 to 65,534"},
    },
)
def reduce_scatter_beyond_its_limits(**options):
    return row_parallel_over_a_split_sequence(**options)


@near_miss("npu_all_gather_base_mm", "256 to 65,534")
def all_gather_of_narrow_rows():
    return column_parallel_over_a_split_sequence(sizes=(128, 288))
