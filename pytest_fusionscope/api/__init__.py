"""The one way in, for notebooks, the plugin and the commands. docs/reference.md describes it.

The names in `__all__` are public. This package's modules hold what else the plugin and the commands call,
and are private. Each name loads on first use, so that the plugin and the gates start without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_fusionscope.api.analyses import analyze
    from pytest_fusionscope.api.captures import load
    from pytest_fusionscope.api.collecting import collect
    from pytest_fusionscope.api.combinations import combine
    from pytest_fusionscope.api.recordings import record_dataflow
    from pytest_fusionscope.api.reviews import review
    from pytest_fusionscope.api.stand_ins import import_vendor, install_stand_ins
    from pytest_fusionscope.api.tasks import write_tasks
else:
    _MODULES = {
        "analyze": "analyses",
        "collect": "collecting",
        "combine": "combinations",
        "import_vendor": "stand_ins",
        "install_stand_ins": "stand_ins",
        "load": "captures",
        "record_dataflow": "recordings",
        "review": "reviews",
        "write_tasks": "tasks",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "analyze",
    "collect",
    "combine",
    "import_vendor",
    "install_stand_ins",
    "load",
    "record_dataflow",
    "review",
    "write_tasks",
]
