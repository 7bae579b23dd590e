import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.base.files import decode
from pytest_fusionscope.base.writing import replacing

MARKS = {
    "utf-8": [b"", codecs.BOM_UTF8],
    "utf-16-le": [codecs.BOM_UTF16_LE],
    "utf-16-be": [codecs.BOM_UTF16_BE],
    "gb18030": [b"", b"\x84\x31\x95\x33"],
}


@pytest.mark.parametrize(("encoding", "mark"), [(name, mark) for name in MARKS for mark in MARKS[name]])
@pytest.mark.parametrize(
    "text", ["", "a,b\n", "| 序号 | 融合 |\r\n", "\x1b\0;;;%%%" * 99 + "算子", "x" * 9999 + "融合"]
)
def test_text_is_read_and_can_be_written_back(text, encoding, mark):
    decoded = decode(mark + text.encode(encoding), "f")
    assert decoded.text == text
    assert (decoded.mark + text).encode(decoded.encoding) == mark + text.encode(encoding)


@given(st.text().filter(lambda text: not text.startswith("\ufeff")))
def test_valid_utf8_is_never_taken_for_gb18030(text):
    assert decode(text.encode(), "f").text == text


def test_bytes_that_are_no_text():
    with pytest.raises(FusionscopeError, match="f: not text in a known encoding"):
        decode(b"caf\xe9\n\xff", "f")


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "report"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report", "earlier")]
