"""The host's processor, and the turning of IR into code that it runs."""

import functools
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tinygrad_mlp.compiler.native import limits
from tinygrad_mlp.compiler.native.ir import Function

# Code that no program uses any more is kept, for the next program that needs it, up to this much memory.
KEPT_BYTES = 32 << 20
_ENGINE_BYTES = 128 << 10  # beside its code, an engine takes less than this
_lock = threading.Lock()


def _after_fork() -> None:
    with suppress(RuntimeError):  # the fork began before this module was loaded
        _lock.release()


if hasattr(os, "register_at_fork"):  # a child would find LLVM half way through another thread's work
    os.register_at_fork(before=_lock.acquire, after_in_parent=_after_fork, after_in_child=_after_fork)


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    cores: int

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    size = (64, 32) if features.get("avx512f") else (32, 16) if features.get("avx") else None
    arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    cpu, (vector_bytes, registers) = llvm.get_host_cpu_name(), size or (16, 32 if arm else 16)
    return Target(cpu, features.flatten(), vector_bytes, registers, limits.cores())


class _Library:
    """Functions that were compiled together. Their code lives for as long as this does."""

    def __init__(self, functions: list[Function], target: Target) -> None:
        # The IR is written already vectorised and hoisted, so no passes run over it: only the code generator.
        module = llvm.parse_assembly(module_text(functions), llvm.create_context())
        binary = _generator(target).emit_object(module)
        # An engine that generated the code itself would keep the IR, and half a megabyte of tables.
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        self.engine.finalize_object()
        self.bytes = _ENGINE_BYTES + 3 * len(binary)


class Code(NamedTuple):
    address: int
    library: _Library


_compiled: weakref.WeakValueDictionary[tuple[Target, str], _Library] = weakref.WeakValueDictionary()
_kept: dict[_Library, None] = {}  # the most recently used last


def load(functions: Iterable[Function]) -> dict[str, Code]:
    """Compile those of `functions` that are new. A function's name is a hash of its text."""
    target, wanted = host(), {function.name: function for function in functions}
    with _lock:
        known = {name: _compiled.get((target, name)) for name in wanted}
        new = [wanted[name] for name, library in known.items() if library is None]
        libraries = {name: library for name, library in known.items() if library is not None}
        if new:
            libraries |= dict.fromkeys((function.name for function in new), _Library(new, target))
        for name, library in libraries.items():
            _compiled[target, name] = library
            _kept[library] = _kept.pop(library, None)
        while sum(library.bytes for library in _kept) > KEPT_BYTES:
            del _kept[next(iter(_kept))]
        return {
            name: Code(libraries[name].engine.get_function_address(name), libraries[name]) for name in wanted
        }


def module_text(functions: Iterable[Function]) -> str:
    return "\n".join(dict.fromkeys(part for function in functions for part in function.definitions()))


def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, jit=True
    )


_generator = functools.cache(_machine)
