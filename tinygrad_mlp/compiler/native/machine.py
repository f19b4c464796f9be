"""The host's processor, and the turning of IR into code that it runs."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tinygrad_mlp.compiler.native.ir import Function

MOST_THREADS = 16
_CACHED_FUNCTIONS = 1024
_lock = threading.Lock()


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu, (vector_bytes, registers) = llvm.get_host_cpu_name(), size or (16, 32 if arm else 16)
    return Target(cpu, features.flatten(), vector_bytes, registers, min(cores, MOST_THREADS))


class Code(NamedTuple):
    address: int
    engine: Any  # the code lives for as long as this does


_compiled: OrderedDict[tuple[Target, str], Code] = OrderedDict()


def load(functions: Iterable[Function]) -> dict[str, Code]:
    """Compile those of `functions` that are new. A function's name is a hash of its text."""
    target, wanted = host(), {function.name: function for function in functions}
    with _lock:
        new = [function for name, function in wanted.items() if (target, name) not in _compiled]
        if new:
            engine = _engine(new, target)
            for function in new:
                _compiled[target, function.name] = Code(engine.get_function_address(function.name), engine)
        for name in wanted:
            _compiled.move_to_end((target, name))
        found = {name: _compiled[target, name] for name in wanted}
        while len(_compiled) > _CACHED_FUNCTIONS:
            _compiled.popitem(last=False)
        return found


def module_text(functions: Iterable[Function]) -> str:
    return "\n".join(dict.fromkeys(part for function in functions for part in function.definitions()))


def _engine(functions: list[Function], target: Target) -> Any:
    # The IR is written already vectorised and hoisted, so no passes run over it: only the code generator.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(module_text(functions)), machine)
    engine.finalize_object()
    return engine
