from pytest_fusionscope.dataflow.ring import Ring

# Block positions 0 1 2 3 4, read as the line 3 4 0 1 2.
RING = Ring(5, opening=3)


def test_line_and_block_positions():
    assert RING.in_block([0, 1, 2, 5]) == [3, 4, 0, 3]
    assert [RING.in_line(position) for position in (3, 4, 0)] == [0, 1, 2]
    assert RING.folded([-1, 4, 6]) == {4, 1}


def test_only_a_site_over_the_blocks_end_wraps():
    assert [RING.wraps(site) for site in [(0, 1), (1, 2), (2, 4), (4, 5)]] == [False, True, False, False]
    repeats, columns = RING.repeats_and_columns([(1, 2), (2, 3)])
    assert (repeats.tolist(), columns.tolist()) == ([[0, 1], [0, 0]], [[4, 0], [0, 1]])


def test_spans_cross_the_cuts_inside_them():
    assert RING.cuts_crossed([(-1, 1), (0, 2), (4, 5)]) == [2, 2, 1, 0, 0]
