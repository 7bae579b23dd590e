import os
import shutil

import pytest
from browser import Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program or os.name != "posix":
        pytest.skip("needs Chromium on PATH, and a POSIX shell")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()
