"""Time and memory of a tape of 100,000 to 1,000,000 ops. Run: python -m benchmarks.tape_growth"""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import tinygrad_mlp as tm

SIZES = (100_000, 300_000, 1_000_000)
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


def seconds(graph: Graph, ops: int) -> tuple[float, float]:
    start = time.process_time()
    x, loss, expected = graph(ops)
    recorded = time.process_time()
    loss.backward()
    end = time.process_time()
    np.testing.assert_array_equal(x.grad, expected)
    return recorded - start, end - recorded


def peak_bytes(graph: Graph, ops: int) -> int:
    tracemalloc.start()
    graph(ops)[1].backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    print("| graph | ops | forward, µs an op | backward, µs an op | peak, bytes an op |")
    print("| --- | --- | --- | --- | --- |")
    for graph in chain, entries:
        rows = []
        for ops in SIZES:
            forward, backward = seconds(graph, ops)
            rows.append(np.array([forward * 1e6, backward * 1e6, peak_bytes(graph, ops)]) / ops)
            print("| {} | {:,} | {:.2f} | {:.2f} | {:.0f} |".format(graph.__name__, ops, *rows[-1]))
        verdicts = [f"{g:.2f}× {'linear' if g <= SLACK else '**not linear**'}" for g in rows[-1] / rows[0]]
        print(f"| {graph.__name__} | growth | {' | '.join(verdicts)} |")


if __name__ == "__main__":
    main()
