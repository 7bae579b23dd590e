"""Runs the shape functions of torch_npu's wheel: `python wheel_shapes.py WHEEL CALLS RESULTS`.

It needs a process of its own, since it defines the operators that the stand-ins define, and since the wheel
also replaces some of torch's own shape functions.
"""

import pickle
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch.utils._pytree import tree_leaves

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
SHAPE_FUNCTIONS = "torch_npu/op_plugin/meta/_meta_registrations.py"
DTYPES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


def schemas(wheel):
    """The vendor's own operators, by name. The file's other sections are about torch's."""
    text = (wheel / SCHEMAS).read_text(encoding="utf-8")
    section = re.search(r"^custom:\n(.*?)^\w", text, re.MULTILINE | re.DOTALL)[1]
    return {schema.partition("(")[0]: schema for schema in re.findall(r"^[- ] func: (.*)", section, re.M)}


def described(results):
    return [
        (list(leaf.shape), str(leaf.dtype)) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
        for leaf in tree_leaves(results)
    ]


def stub_torch_npu():
    """The package itself cannot be imported without CANN."""
    package = MagicMock(**DTYPES)
    package.utils._error_code.ops_error.return_value = ""
    package.npu.utils.get_cann_version.return_value = "9.1.0"
    package.npu.utils._is_gte_cann_version.return_value = True
    package.npu._backends.get_soc_version.return_value = 220  # an A2
    sys.modules.update(
        {
            "torch_npu": package,
            "torch_npu.utils": package.utils,
            "torch_npu.utils._error_code": package.utils._error_code,
            "torch_npu.npu": package.npu,
            "torch_npu.npu.utils": package.npu.utils,
            "torch_npu.npu._backends": package.npu._backends,
        }
    )


def outcome(name, args, kwargs):
    """A description of the results, None if there is no shape function, or the text of its error."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "Meta"):
        return None
    try:
        return described(getattr(torch.ops.npu, name).default(*args, **kwargs))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(wheel, calls_file, results_file):
    library = torch.library.Library("npu", "DEF")
    for schema in schemas(wheel).values():
        library.define(schema)
    stub_torch_npu()
    registrations = runpy.run_path(str(wheel / SHAPE_FUNCTIONS))
    calls = pickle.loads(calls_file.read_bytes())
    results_file.write_bytes(pickle.dumps({key: outcome(*call) for key, call in calls.items()}))
    del registrations  # they last only as long as their library


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
