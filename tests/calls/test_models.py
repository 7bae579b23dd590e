"""Every call and removal in the plans of small public models gives the model's own values."""

import pytest

for package in ("torch", "transformers", "diffusers"):
    pytest.importorskip(package)

from observing import observe  # noqa: E402
from small_models import MODELS  # noqa: E402
from snippets import with_a_recording  # noqa: E402


@pytest.mark.parametrize("name", MODELS)
def test_with_a_recording_every_snippet_is_right(name, tmp_path):
    checked = list(with_a_recording(observe(MODELS[name](), tmp_path)))
    assert checked
    assert [(item.title, found) for item, found in checked if found] == []
