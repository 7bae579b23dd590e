"""The code for a view takes the elements that its strides name, whatever layout the tensor has."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.tasks.functions import Function, shared
from pytest_fusionscope.tasks.views import steps_between

BASE = View("float32", (2, 6, 8), (48, 8, 1))


def written(base, wanted, **options):
    steps = steps_between(base, wanted, **options)
    if steps is None:
        return None
    function = shared([Function("f", ("x",), f"return x{steps}")], [{"x": base.shape}])
    return function.source.partition("return ")[2]


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "code"),
    [
        ((2, 6, 8), (48, 8, 1), 0, "x"),
        ((12, 8), (8, 1), 0, "x.flatten(0, 1)"),
        ((2, 8, 6), (48, 1, 8), 0, "x.transpose(1, 2)"),
        ((2, 6, 4), (48, 8, 1), 4, "x[..., x.shape[-1] // 2 :]"),
        ((2, 6, 4), (48, 8, 2), 1, "x[..., 1::2]"),
        ((2, 5, 8), (48, 8, 1), 0, "x[:, :-1]"),
        ((2, 8), (48, 1), 40, "x[:, -1]"),
        ((2, 2, 6, 4), (48, 4, 8, 1), 0, "x.unflatten(-1, (-1, 4)).transpose(1, 2)"),
        ((2, 3, 6, 8), (48, 0, 8, 1), 0, "x.unsqueeze(1).expand(-1, 3, -1, -1)"),
        # It starts before the base, ends after it, or has windows that overlap.
        ((2, 6, 8), (48, 8, 1), -1, None),
        ((2, 6, 8), (48, 8, 1), 1, None),
        ((4, 3), (1, 1), 0, None),
    ],
)
def test_a_view_is_written_as_a_person_would(shape, strides, offset, code):
    assert written(BASE, View("float32", shape, strides, offset)) == code


def test_a_view_to_write_into_never_copies():
    assert written(BASE, View("float32", (12, 8), (8, 1)), to_write=True) == "x.view(-1, x.shape[-1])"


@given(st.data())
def test_any_chain_of_views(data):
    torch = pytest.importorskip("torch")

    def view_of(tensor):
        return View("int64", tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def permuted(tensor):
        return tensor.permute(data.draw(st.permutations(range(tensor.dim()))))

    base = permuted(
        torch.arange(288).reshape(data.draw(st.sampled_from([(4, 6, 12), (1, 24, 12), (2, 3, 4, 12)])))
    )
    wanted = base.as_strided(
        shape := data.draw(st.sampled_from([(24, 12), (4, 6, 3, 4), (8, 36)])), torch.empty(shape).stride()
    )
    for axis, length in enumerate(shape):
        start = data.draw(st.integers(0, length - 1))
        wanted = wanted.narrow(axis, start, data.draw(st.integers(1, length - start)))
    wanted = permuted(wanted[..., :: data.draw(st.sampled_from([1, 1, 2]))])
    code = written(view_of(base), view_of(wanted))
    assert code is not None or wanted.stride() != base.stride()
    if code:
        assert torch.equal(eval(code, {"x": base.contiguous()}), wanted)


def test_cases_share_code_only_if_their_numbers_follow_from_the_shapes():
    def dividing(*numbers):
        functions = [Function("f", ("x",), f"return x / «n{each}»") for each in numbers]
        return shared(functions, [{"x": (3, 64)}, {"x": (3, 128)}])

    assert dividing(64, 128).body == "return x / x.shape[-1]"
    assert dividing(64, 64).body == "return x / 64"
    assert dividing(64, 100) is None
