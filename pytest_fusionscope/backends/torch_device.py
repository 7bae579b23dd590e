"""A torch device, as the jobs that the probe times."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from importlib import import_module
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.benefit.probe import Device, Job

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# The 910A and the 310P have no bf16 matmul.
_MATMUL_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def torch_device(name: str | None) -> Device:
    torch = _import_torch()
    has_torch_npu = (not name or name.startswith("npu")) and _register_npu(required=bool(name))
    try:
        return _device(torch, _chosen(torch, name, has_torch_npu=has_torch_npu))
    except FusionscopeError:
        raise
    except Exception as error:  # drivers fail in many ways
        raise FusionscopeError(
            f"the probe cannot use {name or 'the accelerator'}: {_causes(error)}"
        ) from error


def current_device(name: str) -> str:
    """Check that it can be used, and make it the device on which events are recorded."""
    kind, _, index = name.partition(":")
    if not name:
        raise FusionscopeError("name a device, such as npu, cuda or cpu")
    torch = _import_torch("a task", "record")
    _chosen(torch, name, has_torch_npu=kind == "npu" and _register_npu(required=True))
    try:
        torch.empty(1, device=name)
        if index and kind != "cpu":
            getattr(torch, kind).set_device(name)
    except Exception as error:  # drivers fail in many ways
        raise FusionscopeError(f"cannot use {name}: {_causes(error)}") from error
    return name


def _import_torch(user: str = "the probe", extra: str = "probe") -> Any:
    """torch would load torch_npu itself, and a broken one would then take every device with it."""
    before = os.environ.get(_AUTOLOAD)
    os.environ[_AUTOLOAD] = "0"
    try:
        return import_module("torch")
    except Exception as error:  # native libraries fail in many ways
        if _is_absent(error, "torch"):
            raise FusionscopeError(
                f"{user} needs torch: install this package with its `{extra}` extra"
            ) from error
        raise FusionscopeError(f"torch does not import: {_causes(error)}") from error
    finally:
        os.environ.pop(_AUTOLOAD, None)
        os.environ.update({} if before is None else {_AUTOLOAD: before})


def _register_npu(*, required: bool) -> bool:
    try:
        import_module("torch_npu")
    except (Exception, SystemExit) as error:
        if not _is_absent(error, "torch_npu"):
            raise FusionscopeError(
                f"torch_npu does not import: {_causes(error)}; source CANN's set_env.sh and check that "
                "torch_npu matches torch, or give --device cuda or cpu"
            ) from error
        if required:
            raise FusionscopeError("an NPU needs torch_npu, which is not installed") from error
        return False
    return True


def _is_absent(error: BaseException, module: str) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name == module


def _causes(error: BaseException) -> str:
    own = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return f"{own} ({_causes(error.__cause__)})" if error.__cause__ else own


def _chosen(torch: Any, name: str | None, *, has_torch_npu: bool) -> str:
    present = [
        kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()
    ]
    if not name and not present:
        cause = "" if has_torch_npu else " (an NPU needs torch_npu, which is not installed)"
        raise FusionscopeError(
            f"no NPU or GPU is visible{cause}; give --device cpu to measure the CPU on purpose"
        )
    name = name or present[0]
    if name.partition(":")[0] not in (*present, "cpu"):
        raise FusionscopeError(
            f"device {name!r} is not available here; choose from {', '.join([*present, 'cpu'])}"
        )
    return name


def _device(torch: Any, name: str) -> Device:
    kind, _, index = name.partition(":")
    backend: Any = None if kind == "cpu" else getattr(torch, kind)
    if backend and index:
        backend.set_device(name)  # events are recorded on the current device

    def synchronize() -> None:
        if backend:
            backend.synchronize(name)

    def copy(size: int) -> Job:
        source = torch.ones(max(size // 4, 1), device=name)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    def matmul(rows: int, width: int) -> Job:
        left, right = (
            torch.randn(n, width).to(name, getattr(torch, _MATMUL_DTYPES[dtype])) for n in (rows, width)
        )
        return lambda: left @ right

    def event_seconds(job: Job) -> float:
        start, end = (backend.Event(enable_timing=True) for _ in range(2))
        start.record()
        job()
        end.record()
        synchronize()
        return float(start.elapsed_time(end)) / 1e3

    dtype = "bf16"
    try:
        matmul(64, 64)()
        synchronize()  # launches are queued, so a missing operator may fail only here
    except Exception:  # if the cause is another, fp16 meets it too
        dtype = "fp16"
    events = None
    with suppress(Exception):  # the peaks need no events, and the peak file says that there were none
        events = event_seconds if math.isfinite(event_seconds(synchronize)) else None
    return Device(name, copy, matmul, synchronize, event_seconds=events, matmul_dtype=dtype)
