"""Made-up kernels that the tests of reviews share."""

from made_up import cube
from support import X, vec

OPERANDS = "64,32;32,256"
MATMUL, GELU = cube("MatMul", 100, OPERANDS, X), vec("Gelu", 20)
CONTROLS = [
    vec(op, 40, str(size), str(size)) for size, op in enumerate(("Exp", "Log", "Sin", "Abs", "Erf"), 5)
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
