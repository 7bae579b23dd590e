"""Plain-PyTorch stand-ins for the vendor's fused operators. docs/stand-ins.md describes them.

Importing this package defines them all, as `torch.ops.npu.<name>`.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
