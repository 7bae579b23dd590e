from itertools import combinations
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.report.flow_picture import flow_picture


def picture(count, links):
    members = tuple(f"Op{number}" for number in range(count))
    return flow_picture(SimpleNamespace(members=members, links=links, member_shapes=("f[2]",) * count), {})


def test_a_writer_stands_just_above_its_first_reader():
    # 0 -> 1 -> 3, and 2 -> 3
    first, second, side, last = picture(4, [(0, 1), (1, 3), (2, 3)]).boxes
    assert first.y < second.y == side.y < last.y
    assert first.x == second.x < last.x < side.x


def test_without_links_there_are_no_arrows():
    drawn = picture(2, [])
    assert (drawn.arrows, drawn.boxes[0].y < drawn.boxes[1].y) == ([], True)


@given(count=st.integers(1, 40), pairs=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 39))))
def test_boxes_lie_apart_and_inside_and_arrows_point_down(count, pairs):
    links = {(writer, reader) for writer, reader in pairs if writer < reader < count}
    drawn = picture(count, links)
    boxes, shown = drawn.boxes, [link for link in links if link[1] < 32]
    assert (len(boxes), len(drawn.arrows)) == (min(count, 32), len(shown))
    assert all(boxes[writer].y < boxes[reader].y for writer, reader in shown)
    assert all(a.y != b.y or abs(a.x - b.x) >= a.width for a, b in combinations(boxes, 2))
    assert all(0 <= b.x <= drawn.width - b.width and 0 <= b.y <= drawn.height - b.height for b in boxes)
