"""Check a stored record."""

from pytest_fusionscope.gate.review_records import check_record

__all__ = ["check_record"]
