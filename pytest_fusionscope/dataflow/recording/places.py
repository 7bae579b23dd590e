"""Where in the model's code the running operator is."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

import pytest_fusionscope
from pytest_fusionscope.dataflow.recording.file import Place

_TORCH, _OURS = (os.path.dirname(path) + os.sep for path in (torch.__file__, pytest_fusionscope.__file__))
_DYNAMO = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_INSTALLED = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The frames outside these belong to whoever called backward().
_STARTS_BACKWARD = frozenset({"_engine_run_backward", "backward", "grad"})


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[str, str]] = []


class Places:
    def __init__(self, outermost: FrameType | None, on_buffer: Callable[[torch.Tensor], None]) -> None:
        """Frames outside `outermost` are no part of the model."""
        self._outermost, self._on_buffer = outermost, on_buffer
        self._numbers: dict[Place, int] = {}
        self._functions: dict[CodeType, tuple[str, str] | None] = {}
        self._paths = WeakIdKeyDictionary()
        self._running = _Running()

    @property
    def listed(self) -> list[Place]:
        return list(self._numbers)

    def buffers(self) -> Iterator[torch.Tensor]:
        """Those that the modules seen hold now."""
        return (each for module in list(self._paths) for each in _buffers(module, recurse=False))

    @property
    def in_a_module(self) -> bool:
        return bool(self._running.modules)

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._entered),
            register_module_forward_hook(self._left, always_call=True),
            warnings.catch_warnings(),
        ):
            # The hooks that torch warns of are these two, which the user can do nothing about.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            try:
                yield
            finally:
                self._outermost = None

    def _entered(self, module: torch.nn.Module, inputs: object) -> None:
        name = type(module).__name__
        if module not in self._paths:
            # One that the model calls without holding it has no name there, and goes by its caller's.
            caller = self._running.modules[-1][0] if self.in_a_module else name
            for path, inner in module.named_modules(prefix=caller):
                self._paths.setdefault(inner, path)
            for buffer in _buffers(module, recurse=True):
                self._on_buffer(buffer)
        self._running.modules.append((self._paths[module], name))

    def _left(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        del self._running.modules[-1:]

    def here(self) -> Place:
        frames, is_compiled = [], False
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            if code not in self._functions:
                self._functions[code] = _function_and_file(code)
            if function := self._functions[code]:
                frames.append((*function, frame.f_lineno or 0))
            elif code.co_name in _STARTS_BACKWARD and code.co_filename.startswith(_TORCH + "autograd"):
                break
            else:
                is_compiled = is_compiled or _calls_compiled_code(code)
            frame = None if frame is self._outermost else frame.f_back
        module, module_class = self._running.modules[-1] if self.in_a_module else (None, None)
        return Place(tuple(reversed(frames)), module, module_class, is_compiled)

    def number(self, place: Place) -> int:
        return self._numbers.setdefault(place, len(self._numbers))


def _calls_compiled_code(code: CodeType) -> bool:
    """Before its wrapper had a name of its own, only the class told it from that of `disable`."""
    return code.co_filename == _DYNAMO and (
        code.co_name == "compile_wrapper"
        or getattr(code, "co_qualname", "").startswith("_TorchDynamoContext.")
    )


def _buffers(module: torch.nn.Module, *, recurse: bool) -> Iterator[torch.Tensor]:
    return (each for each in module.buffers(recurse) if not torch.nn.parameter.is_lazy(each))


def _function_and_file(code: CodeType) -> tuple[str, str] | None:
    """None for what is not the model's: torch, the recorder and the standard library."""
    file = code.co_filename
    is_standard = file.startswith(_STANDARD_LIBRARY) and not any(name in file for name in _INSTALLED)
    if is_standard or file.startswith((_TORCH, _OURS)):
        return None
    return getattr(code, "co_qualname", code.co_name), relative_name(file)


def relative_name(file: str) -> str:
    """From the folder of installed packages, the working folder or an import root. Otherwise its name."""
    path = Path(file)
    if installed := [at for at, part in enumerate(path.parts) if part in _INSTALLED]:
        return "/".join(path.parts[installed[-1] + 1 :])
    for root in map(Path, map(os.path.abspath, (".", *sorted(map(str, sys.path), key=len, reverse=True)))):
        if path.is_relative_to(root) and root != root.parent:
            return path.relative_to(root).as_posix()
    return path.name if path.is_absolute() else path.as_posix()
