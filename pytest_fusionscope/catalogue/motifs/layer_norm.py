"""LayerNorm and BatchNorm, written out."""

from __future__ import annotations

import math

from pytest_fusionscope.catalogue.motifs.norm_arguments import (
    epsilon,
    norm_bias,
    norm_weight,
    written_out,
)
from pytest_fusionscope.catalogue.motifs.rms_norm import (
    OVER_THE_LAST_AXIS,
    computing_dtype,
    is_weight,
    mean,
    over_root,
)
from pytest_fusionscope.catalogue.operands import (
    ROW_STATISTICS,
    Need,
    Operands,
    UnrecordedError,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    among,
    div,
    either,
    mul,
    op,
    shift,
    squared,
    sub,
)

VARIANCE = "take the variance about the mean, in fp32: E[x^2]-E[x]^2 cancels"
_X, _WEIGHT, _BIAS = Value("x"), Value("weight"), Value("bias")
_MEAN = mean(_X, "statistic")
_CENTRED = sub(_X, _MEAN).named("centred")
_VARIANCE = either(
    mean(either(squared(_CENTRED), among("squareddifference", _X, _MEAN)), "variance"),
    op("reducevar", _X).named("spread"),
    sub(mean(squared(_X), "variance"), squared(_MEAN)),
)
# x - mean may be computed once or twice.
_NUMERATOR = either(_CENTRED, sub(_X, _MEAN))
_NORMED = either(
    over_root(_NUMERATOR, _VARIANCE),
    div(_NUMERATOR, shift(op("reducestd", _X).named("spread")).named("late_eps")),
)

LAYER_NORM = Motif(
    "LayerNorm",
    (add(mul(_NORMED, _WEIGHT), _BIAS), mul(_NORMED, _WEIGHT), _NORMED),
    lambda m: (
        m.size("result") == m.size("x") > m.size("statistic")
        and is_weight(m, "weight")
        and is_weight(m, "bias")
    ),
    distinctive=True,
    becomes="LayerNorm",
    takes=("x", "weight", "bias"),
    tells=("weight", "late_eps"),
    hazards=(VARIANCE,),
)

# At inference the statistics are stored, so there is no reduction.
_RUNNING_MEAN, _RUNNING_VARIANCE = Value("mean"), Value("variance")
_GAIN = over_root(_WEIGHT, _RUNNING_VARIANCE)
_PADDED = shift(_RUNNING_VARIANCE).named("padded")
_NAMED_GAIN = either(
    mul(op("rsqrt", _PADDED), _WEIGHT).named("gain"), div(_WEIGHT, op("sqrt", _PADDED)).named("gain")
)
BATCH_NORM = Motif(
    "BatchNorm",
    (
        add(mul(_X, _NAMED_GAIN), sub(_BIAS, mul(_RUNNING_MEAN, _NAMED_GAIN))),
        add(mul(over_root(sub(_X, _RUNNING_MEAN), _RUNNING_VARIANCE), _WEIGHT), _BIAS),
        add(mul(sub(_X, _RUNNING_MEAN), _GAIN), _BIAS),
    ),
    lambda m: m.size("x") > m.size("variance") == m.size("mean"),
    through=LAYOUTS,
    distinctive=True,
    becomes="BatchNorm",
    hazards=("a tiny variance magnifies rounding in the scale",),
)


def _has_its_constants(m: Operands) -> bool:
    """A row of 3s and -997s is normalised to 1s and -1s. So wide a spread leaves no trace of epsilon."""
    if (value := m.value_at(3, -997)) is None:
        raise UnrecordedError
    expected = (3 if m.has("weight") else 1) + 3 * m.has("bias")
    # Close enough to tell a division by n from one by n - 1, up to a width of 25,000.
    return math.isclose(value, expected, rel_tol=1e-5)


LAYER_NORM_NEEDS = (
    OVER_THE_LAST_AXIS,
    ROW_STATISTICS,
    floating("x"),
    Need(
        _has_its_constants,
        "confirm that the code centres x on its own mean, and divides by the root of the variance, "
        "taken over n and not n - 1",
        "its exponents or constants are not LayerNorm's",
    ),
)


def write_layer_norm(m: Operands, s: Draft) -> str:
    norm, dtype = written_out(m), computing_dtype(m)
    x = s.take("x", m["x"], dtype)
    weight, bias = norm_weight(norm, s, dtype, like=None), norm_bias(norm, s, dtype, like=None)
    s.give("y", m["result"], dtype)
    return f"y = torch.nn.functional.layer_norm({x}, x.shape[-1:], {weight}, {bias}, {epsilon(norm, s)})"
