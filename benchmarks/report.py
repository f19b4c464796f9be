"""Results as Markdown, printed as they come."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.peak import CORES, peak_flops
from benchmarks.race import Contender

COLUMNS = ("ours", "peer", "peer's time", "ratio", "target", "verdict")
_PACKAGES = {
    "tinygrad_mlp",
    "numpy",
    "llvmlite",
    "jax",
    "torch",
    "scikit-learn",
    "autograd",
    "mygrad",
    "onnxruntime",
    "pytensor",
}


def figure(x: float) -> str:
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def timing(contender: Contender) -> str:
    """The median, and half the range of the rounds as a share of it."""
    if contender.failure:
        return (
            "failed: " + re.sub(r"/[^\s'\"]+/", "", contender.failure.splitlines()[0]).replace("|", "/")[:100]
        )
    middle = median(contender.times)
    spread = f" ±{np.ptp(contender.times) / 2 / middle:.0%}" if len(contender.times) > 1 else ""
    return duration(middle) + spread


def fastest(contenders: Sequence[Contender]) -> Contender:
    return min(contenders, key=lambda contender: np.inf if contender.failure else median(contender.times))


def speedup(ours: Contender, peer: Contender) -> float:
    """How many times faster we are; NaN where either failed."""
    return np.nan if ours.failure or peer.failure else median(peer.times) / median(ours.times)


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)

    def write(self, text: str = "") -> None:
        self.lines.append(text)
        print(text, flush=True)

    def table(self, title: str, note: str, *columns: str) -> None:
        self.write(f"\n## {title}\n\n{note}\n")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells: Any) -> None:
        self.write("| " + " | ".join(map(str, cells)) + " |")

    def judge(self, ratio: float, target: float | None, at_most: bool = False) -> list[str]:
        """The cells for ratio, target and verdict. Every verdict counts towards the closing line."""
        if target is None:
            return ["" if np.isnan(ratio) else f"{figure(ratio)}×", "", ""]
        met = ratio <= target if at_most else ratio >= target
        self.verdicts.append("failed" if np.isnan(ratio) else "met" if met else "missed")
        shown = "" if np.isnan(ratio) else f"{figure(ratio)}×"
        return [
            shown,
            f"{'≤' if at_most else '≥'} {target:.3g}×",
            "met" if met else f"**{self.verdicts[-1]}**",
        ]

    def versus(self, contenders: Sequence[Contender], target: float | None) -> list[str]:
        """The cells under `COLUMNS`, for the first contender against the fastest of the others."""
        ours, peer = contenders[0], fastest(contenders[1:])
        lost = [
            f"{other.name} {timing(other)}" for other in contenders[1:] if other.failure and other is not peer
        ]
        return [
            timing(ours),
            "; ".join([peer.name, *lost]),
            timing(peer),
            *self.judge(speedup(ours, peer), target),
        ]

    def open(self, rounds: int) -> None:
        installed = {d.name: d.version for d in metadata.distributions() if d.name in _PACKAGES}
        versions = ", ".join(f"{name} {version}" for name, version in sorted(installed.items()))
        blas = ", ".join(
            f"{pool['internal_api']} {pool['version']}, {pool.get('architecture', 'default')} kernels, "
            f"{pool['num_threads']} threads"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        )
        self.write("# Benchmarks\n")
        self.write(f"- {_processor()}, {CORES} cores, {platform.system()} on {platform.machine()}.")
        self.write(
            f"- Measured peak: {peak_flops() / 1e9:.0f} GFLOP/s of float32 multiply-adds on all cores."
        )
        self.write(f"- Python {platform.python_version()}, {versions}.")
        self.write(f"- NumPy's BLAS: {blas or 'not identified'}.")
        self.write(
            f"- Times are medians of {rounds} interleaved rounds (at most 3 in the slowest rows), ± half "
            "their range. A ratio is the peer's time over ours, against the peer's fastest setting. Results "
            "were compared before they were timed."
        )

    def close(self) -> None:
        counts = ", ".join(f"{self.verdicts.count(word)} {word}" for word in ("met", "missed", "failed"))
        self.write(f"\nTargets: {counts}.")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (name[1] if name else platform.processor()) + vectors
