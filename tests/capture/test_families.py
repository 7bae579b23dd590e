import pytest

from made_up import collective, cube
from support import X, made, vec


@pytest.mark.parametrize(
    ("kernel", "family"),
    [
        (vec("Relu"), "activation"),
        (vec("Relu", core="AI_CPU", counters=False), "other"),
        (vec("Mystery"), "unknown"),
        (cube("Mystery", 10, X, X), "matmul"),
        (cube("FlashAttentionScore", 10, X, X), "attention"),
        (collective(10), "communication"),
    ],
)
def test_the_frame_shows_the_family_that_the_rules_use(kernel, family):
    assert made([[kernel, vec("Neg")]]).frame["family"].tolist() == [family, "elementwise"]


def test_one_launch_without_counters_keeps_its_operators_family():
    custom = cube("Mystery", 10, X, X)
    assert set(made([[custom, custom.but(counters=False), custom]]).frame["family"]) == {"matmul"}
