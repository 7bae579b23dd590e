from made_up import write_demo
from support import DEMO


def test_the_demo_captures_are_what_their_generator_writes(tmp_path):
    write_demo(tmp_path)
    written = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*.csv")}
    assert written == {path.relative_to(DEMO): path.read_bytes() for path in DEMO.rglob("*.csv")} != {}
