"""Made-up kernels that the tests of reviews share."""

from collections import Counter
from string import ascii_lowercase

from pytest_fusionscope.base.tensors import parse_tensors
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import family_of
from pytest_fusionscope.catalogue.words import words_for
from pytest_fusionscope.dataflow.boundary import Size

from made_up import cube
from support import X, vec

OPERANDS = "64,32;32,256"
MATMUL, GELU = cube("MatMul", 100, OPERANDS, X), vec("Gelu", 20)
CONTROLS = [
    vec(op, 40, str(size), str(size)) for size, op in enumerate(("Exp", "Log", "Sin", "Abs", "Erf"), 5)
]
MORE_CONTROLS = [
    kernel.but(inputs=f"{size}", outputs=f"{size}") for size, kernel in enumerate(CONTROLS[1:], 20)
]
ADD, NORM = vec("Add", inputs=f"{X};{X}"), vec("RmsNorm", inputs=f"{X};256")


def fused_matmul(us, mac_us, **fields):
    return cube("FusedMatMul", us, OPERANDS, X, mac=mac_us / us, **fields)


def add_norm(us, shape=X, **fields):
    """Its 4 us of vec work is that of Add and RmsNorm together."""
    return vec(
        "AddRmsNorm",
        us,
        f"{shape};{shape};256",
        f"{shape};{shape}",
        **{"vec": 4 / us, "launch_us": 0} | fields,
    )


def only(comparison):
    [found] = comparison.reviews
    return found


def slower(kernels, factor=1.15):
    return [k.but(us=k.us * factor, launch_us=k.launch_us * factor) for k in kernels]


def at_a_slower_clock(kernels, factor):
    """The same cycles take longer."""
    return [k.but(clock_mhz=k.clock_mhz / factor) for k in slower(kernels, factor)]


# The letter after a shape. With "z" the tensor is stored in tiles.
_DTYPES = {
    "": "FLOAT16",
    "z": "FLOAT16",
    "f": "FLOAT",
    "i": "INT32",
    "l": "INT64",
    "q": "INT8",
    "b": "BOOL",
    "h": "BF16",
}


def _tensor(text):
    shape = text.rstrip(ascii_lowercase)
    letter = text[len(shape) :]
    return parse_tensors(shape.strip("()"), _DTYPES[letter], "FRACTAL_NZ" if letter == "z" else "ND")[0]


def kernel(text, **fields):
    """From "Gather 4,8 2l > 2,8". "()" is a scalar and "?" unknown. "op!" is a custom kernel on the Cube."""
    (name, *inputs), outputs = (side.split() for side in text.split(">"))
    op, on_cube = name.rstrip("!"), name.endswith("!")
    family = family_of(op)
    tensors = (tuple(map(_tensor, side)) or None for side in (inputs, outputs))
    usual = {"pipes": None, "words": words_for(op, family), "uses_cube": on_cube, "opaque": on_cube}
    return Kernel(op, op, family, *tensors, 1.0, **usual | fields)


def program(text):
    """Several kernels, between semicolons."""
    return [kernel(each) for each in text.split(";") if each.strip()]


def amounts(text):
    """From "100 2x50f": one float16 tensor of 100 elements, and two float ones of 50."""
    counts = Counter()
    for times, _, size in (word.rpartition("x") for word in text.split()):
        tensor = _tensor(size)
        counts[Size(tensor.dtype, tensor.elements, size.endswith("z"))] += int(times or 1)
    return dict(counts)
