"""The machine's peak: float32 multiply-adds that never leave the registers, on every core at once."""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Lanes and independent sums that fill the pipelines of NEON, AVX2 and AVX-512. The best of them counts.
_SHAPES = [(4, 24), (8, 12), (16, 24)]
_TURNS = 5_000_000


@functools.cache
def peak_flops() -> float:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return max(_flops(lanes, sums) for lanes, sums in _SHAPES)


def _flops(lanes: int, sums: int) -> float:
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly(str(_loop(lanes, sums))), machine) as engine:
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
        seconds = min(_on_every_core(lambda: run((ctypes.c_float * (lanes * sums))())) for _ in range(8))
    return 2 * lanes * sums * _TURNS * CORES / seconds


def _on_every_core(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(CORES):
            pool.submit(work)
    return time.perf_counter() - began


def _loop(lanes: int, sums: int) -> ir.Module:
    """`run(x)` repeats `x[i] = x[i] · x[i] + x[i]` on `sums` vectors, between one load and one store."""
    module, vector, integer = ir.Module(), ir.VectorType(ir.FloatType(), lanes), ir.IntType(32)
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    run = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "run")
    entry, body, done = (ir.IRBuilder(run.append_basic_block()) for _ in range(3))
    places = [entry.gep(run.args[0], [integer(i)]) for i in range(sums)]
    firsts = [integer(0), *(entry.load(place, align=4) for place in places)]
    entry.branch(body.block)
    turn, *values = carried = [body.phi(first.type) for first in firsts]
    nexts = [body.add(turn, integer(1)), *(body.call(fma, [x, x, x]) for x in values)]
    for phi, first, following in zip(carried, firsts, nexts, strict=True):
        phi.add_incoming(first, entry.block)
        phi.add_incoming(following, body.block)
    body.cbranch(body.icmp_signed("<", nexts[0], integer(_TURNS)), body.block, done.block)
    for value, place in zip(nexts[1:], places, strict=True):
        done.store(value, place, align=4)
    done.ret_void()
    return module
