"""Made-up scenarios from the outside data. The figures are each scenario's own, under 1% of jitter."""

import pytest

# Folder, arms, exit code, and each review's verdict, work, and times before and after.
CASES = [
    # The shared expert's 24 + 4 + 14 ran behind the routed ones.
    ("shared-expert-was-hidden", "", 1, [("needs-evidence", "equal", 160 + 6 + 84, 170 + 6 + 90)]),
    ("host-bound-triton", "", 1, [("step-loss", "equal", 6 + 5 + 7, 9)]),
    ("expert-load-varies", "", 0, [("confirmed", "equal", 120 + 18 + 12, 125)]),
    (
        "expert-loop-to-grouped",
        "",
        0,
        [("confirmed", "equal", 4 * 46 + 2048 * 0.135, 20 + 180 + 14 + 92 + 24)],
    ),
    *(
        (
            "prefill-and-decode-mixed",
            arms,
            0,
            [("confirmed", "equal", 7.2, 4.2), ("confirmed", "equal", 33, 24.5)],
        )
        for arms in ("", "before-steps after-steps", "before-midway after-midway")
    ),
    *(
        ("whole-moe-in-one-kernel", arms, 0, [("confirmed", "unverified", 26 + 120 + 65 + 18 + 12 + 37, 245)])
        for arms in ("", "before after-weights-first")
    ),
    ("norms-batched-across-layers", "", 0, [("confirmed", "equal", 5 * 9, 4 + 4 + 5 + 2 + 5 + 5 + 4)]),
    ("attention-on-half-the-keys", "", 1, [("unequal-work", "unequal", 70 + 120 + 70, 95)]),
    ("pipeline-ranks", "", 0, [("confirmed", "equal", 14 + 18, 24.5)] * 2),
    ("fusion-split-in-two", "", 1, [("needs-evidence", "unverified", 185, 45 + 280)]),
    ("baseline-without-counters", "", 0, [("confirmed", "equal", 14 + 18, 24.5)]),
    ("baseline-without-counters", "before after-flat", 1, [("needs-evidence", "equal", 32, 32)]),
    ("autotune-trials", "", 1, []),
    ("autotune-trials", "before-steps after-steps", 1, []),
    (
        "qkv-and-gate-up-merged",
        "",
        0,
        [("confirmed", "equal", 28.8 + 11 + 11, 41.7), ("confirmed", "equal", 170, 157.9)],
    ),
    ("rope-on-k-only", "", 1, [("unequal-work", "unequal", 40 + 10, 10)]),
    ("was-hidden-now-exposed", "", 1, [("step-loss", "equal", 0, 300)]),
    ("neighbour-pays", "", 1, [("step-loss", "equal", 20, 12)]),
    ("batch-norm-folded", "", 0, [("confirmed", "unverified", 30, 0)]),
]


@pytest.fixture
def case(outside_data, command):
    def review(folder, arms=""):
        paths = (outside_data("cases/review") / folder / arm for arm in (arms or "before after").split())
        return command("review", *paths, "--json")

    return review


@pytest.mark.parametrize(
    ("folder", "arms", "status", "expected"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES]
)
def test_verdict_work_and_times(case, folder, arms, status, expected):
    result = case(folder, arms)
    found = [(r["verdict"], r["work"], r["before_us"], r["after_us"]) for r in result.json["reviews"]]
    assert (result.status, found) == (
        status,
        [(*e[:2], *(pytest.approx(us, rel=0.015) for us in e[2:])) for e in expected],
    )


@pytest.mark.parametrize(
    ("folder", "arms", "said", "not_said"),
    [
        ("neighbour-pays", "", "MatMul (100.0 to 200.0", "idle"),
        ("host-bound-triton", "", "idle time", "Sub"),
        ("fusion-split-in-two", "", "shapes are missing", "PipeUtilization"),
        ("baseline-without-counters", "before after-flat", "the before arm", "both"),
    ],
)
def test_advice(case, folder, arms, said, not_said):
    [review] = case(folder, arms).json["reviews"]
    assert (said in review["reason"], not_said in review["reason"]) == (True, False)


def test_the_steps_figures(case):
    assert case("shared-expert-was-hidden").json["reviews"][0]["outcome"] == "loss"
    assert case("host-bound-triton").json["step_period_us"] == pytest.approx(
        [8 * 36 + 50, 8 * 45 + 50], rel=0.01
    )
    assert case("was-hidden-now-exposed").json["step_us"] == pytest.approx([500, 800], abs=0.01)
    mixed = case("prefill-and-decode-mixed", "before-steps after-steps").json
    assert mixed["step_us"][0] == pytest.approx((4174 + 7 * 1703) / 8, rel=0.01)
    assert mixed["step_us"][0] < mixed["step_period_us"][0]
    assert case("autotune-trials").json["outcome"] == "indistinguishable"
    assert (
        case("autotune-trials", "before-steps after-steps").json["findings"][0]["code"] == "not-steady-state"
    )


def test_half_the_keys_is_half_the_macs(case):
    arithmetic = case("attention-on-half-the-keys").json["reviews"][0]["work_arithmetic"]
    assert all(f"x {2 * 32 * 1024 * keys * 128:,} MACs" in arithmetic for keys in (1024, 512))


@pytest.mark.parametrize(
    "arguments", ["check-capture ranks", "analyze ranks", "review ranks {}", "review {} ranks"]
)
def test_a_rank_without_a_table_is_named(outside_data, command, monkeypatch, arguments):
    other = outside_data("cases/review") / "pipeline-ranks" / "after"
    monkeypatch.chdir(outside_data("cases/review") / "missing-table-or-rank")
    result = command(*(word.format(other) for word in arguments.split()), "--json")
    assert (result.status, "worker_4102_" in result.out) == (2, True)


@pytest.mark.parametrize(
    ("pair", "title", "saved_us"),
    [
        ("colqwen-swiglu-graph", "SplitVD+AutomaticBufferFusionOp -> SwiGlu", 38.988),
        ("paddle-packed-mlp", "MatMul+MatMul+AutomaticBufferFusionOp -> MatMul+SwiGlu", 5.02),
        # The MatMul took 1.0 us longer once the residual Add left it.
        (
            "mineru-rmsnorm",
            "MatMul+Cast+Square+AutomaticBufferFusionOp+Mul+Mul -> MatMul+InplaceAddRmsNorm",
            3.761 - 1,
        ),
    ],
)
def test_renumbered_kernels_of_served_models(outside_data, command, pair, title, saved_us):
    result = command("review", *(outside_data("pairs") / pair / arm for arm in ("before", "after")), "--json")
    [review] = result.json["reviews"]
    assert (result.status, " -> ".join("+".join(review[side]) for side in ("replaced", "fused"))) == (
        0,
        title,
    )
    assert review["before_us"] - review["after_us"] == pytest.approx(saved_us, abs=0.1)


def test_merged_launches_get_no_prediction_and_one_outcome(outside_data, command):
    result = command(
        "review", *(outside_data("pairs") / "superkernel-gmm" / arm for arm in ("before", "after")), "--json"
    ).json
    assert (result["reviews"][0]["predicted_us"], result["outcome"]) == (
        None,
        result["reviews"][0]["outcome"],
    )


def test_busy_times_serve_where_there_are_no_cycles(outside_data, command):
    result = command(
        "review", *(outside_data("pairs") / "matmul-gelu-a2" / arm for arm in ("before", "after")), "--json"
    )
    assert result.json["reviews"][0]["busy_ratio"] == pytest.approx(1, abs=0.05)


def test_a_slower_kernel_in_a_faster_step(captures, command):
    result = command("review", captures / "swiglu-decode-fused-triton", captures / "swiglu-decode-fused-cann")
    assert result.out.startswith("the step gained: its period fell from 672 to 358 us")
    assert (result.status, "epilogue-defect" in result.out) == (1, True)


def test_a_loss_can_be_won_back(captures, command):
    result = command(
        "review", captures / "swiglu-prefill-fused-cann", captures / "swiglu-prefill-fused-triton", "--json"
    )
    [review] = result.json["reviews"]
    assert review["recoverable_us"] > 0
    assert review["recoverable_us"] - review["mended_gain_us"] == pytest.approx(24.2 - 17.5, abs=0.1)
    assert not any("reduction" in suspect for suspect in review["suspects"])


@pytest.mark.parametrize("name", ["swiglu-prefill-unfused", "swiglu-decode-unfused"])
@pytest.mark.parametrize("order", [1, -1])
def test_real_reruns_are_indistinguishable(captures, command, name, order):
    result = command("review", *[captures / name, captures / f"{name}-run2"][::order], "--json").json
    assert (result["outcome"], result["period_outcome"], result["reviews"]) == (
        *["indistinguishable"] * 2,
        [],
    )
