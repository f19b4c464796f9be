"""Time and memory of a tape of 100,000 to 1,000,000 ops. Run: python -m benchmarks.tape_growth"""

import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numpy.typing import NDArray

import tinygrad_mlp as tm

SIZES = (100_000, 300_000, 1_000_000)
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
SLACK = 1.5  # growth counts as linear while the cost of an op rises by no more than this factor

Graph = Callable[[int], tuple[tm.Tensor, tm.Tensor, float]]  # a leaf, a loss, and each entry's gradient


def chain(ops: int) -> tuple[tm.Tensor, tm.Tensor, float]:
    """Each value is used twice, so a walk that followed every path would never end."""
    x = y = tm.Tensor(np.ones(16), requires_grad=True)
    for _ in range(ops // 2):
        y = (y + y) * 0.5
    return x, y.sum(), 1


def entries(ops: int) -> tuple[tm.Tensor, tm.Tensor, float]:
    """Every entry of one long vector is read, tripled and stacked."""
    x = tm.Tensor(np.ones(ops // 3), requires_grad=True)
    return x, tm.stack([3 * entry for entry in x]).sum(), 3


def cost_of_an_op(graph: Graph, ops: int) -> NDArray[np.float64]:
    """Microseconds forward, microseconds backward, and bytes at the peak. It needs a fresh process."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    x, loss, expected = graph(ops)
    recorded = time.process_time()
    loss.backward()
    end, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    np.testing.assert_array_equal(x.grad, expected)
    return np.array([(recorded - start) * 1e6, (end - recorded) * 1e6, (peak - before) * RSS_UNIT]) / ops


def main() -> None:
    print("| graph | ops | forward, µs an op | backward, µs an op | peak, bytes an op |")
    print("| --- | --- | --- | --- | --- |")
    for graph in chain, entries:
        rows = []
        for ops in SIZES:
            with ProcessPoolExecutor(1) as fresh:
                rows.append(fresh.submit(cost_of_an_op, graph, ops).result())
            print("| {} | {:,} | {:.2f} | {:.2f} | {:.0f} |".format(graph.__name__, ops, *rows[-1]))
        verdicts = [f"{g:.2f}× {'linear' if g <= SLACK else '**not linear**'}" for g in rows[-1] / rows[0]]
        print(f"| {graph.__name__} | growth | {' | '.join(verdicts)} |")


if __name__ == "__main__":
    main()
