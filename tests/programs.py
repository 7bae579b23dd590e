"""Write a made-up capture as the program that launched it, so that its true dataflow is known."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from made_up import cube
from support import plan, vec

WALL = cube("FlashAttentionScore", 50, "9,9", "9,9")
_CUBES = ("MatMul", "Matmul", "Conv")


@dataclass(frozen=True, eq=False)
class T:
    """A tensor. One that no kernel made is an input of the program."""

    shape: tuple[int, ...]
    dtype: str = "FLOAT16"
    maker: int | None = None

    def view(self, *shape):
        return T(shape, self.dtype, self.maker)


def t(*shape, dtype="FLOAT16"):
    return T(shape, dtype)


SCALAR = t()


@dataclass
class Program:
    kernels: list = field(default_factory=list)
    # For each kernel, the kernels whose results it reads.
    reads: list = field(default_factory=list)

    def __call__(self, op, *inputs, to=None, dtype=None, also=(), **fields):
        """Launch `op`. By default its result has the inputs' broadcast shape. `also` are further results."""
        shape = np.broadcast_shapes(*(each.shape for each in inputs)) if to is None else to
        made = [
            T(each.shape, each.dtype, len(self.kernels))
            for each in (T(shape, dtype or inputs[0].dtype), *also)
        ]
        shapes = [";".join(",".join(map(str, each.shape)) for each in side) for side in (inputs, made)]
        dtypes = [";".join(each.dtype for each in side) for side in (inputs, made)]
        maker, us = (cube, 50) if any(name in op for name in _CUBES) else (vec, 10)
        self.kernels.append(maker(op, us, *shapes, dtype=dtypes[0], out_dtype=dtypes[1], **fields))
        self.reads.append({each.maker for each in inputs} - {None})
        return made if also else made[0]

    def linear(self, x, width, op="MatMulV2", *further, **fields):
        return self(op, x, t(width, x.shape[-1], dtype=x.dtype), *further, to=(x.shape[0], width), **fields)

    def norm(self, op, x):
        return self(op, x, t(x.shape[-1], dtype=x.dtype))

    def reduce(self, op, x):
        return self(op, x, to=(*x.shape[:-1], 1))

    def half(self, x):
        return self("Slice", x, to=(*x.shape[:-1], x.shape[-1] // 2))

    def trains(self):
        self.kernels.append(vec("ReluGrad", 10, "3", "3"))


def operators_in(kernels, **settings):
    return [found for block in plan([*kernels, WALL], **settings).blocks for found in block.operators]


def written(write, **options):
    program = Program()
    write(program, **options)
    return program
