"""Score `compare` on networks with known mistakes and on hard right gradients, beside PyTorch and JAX."""

import argparse
import itertools
from collections import defaultdict

import numpy as np

import tinygrad_mlp as tm
from benchmarks.diagnosis import networks, other_networks
from benchmarks.diagnosis.hard import HARD, hard_case
from benchmarks.diagnosis.scoring import SCALES, score

BATCHES = {"first": networks.NETWORKS, "second": other_networks.NETWORKS}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.diagnosis", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--batch", choices=BATCHES, nargs="+", default=list(BATCHES), help="default: all")
    parser.add_argument("--no-peers", action="store_true", help="run without PyTorch and JAX")
    options = parser.parse_args()
    peers = {}
    if not options.no_peers:
        from benchmarks.diagnosis.peers import PEERS as peers
    tally = defaultdict(lambda: defaultdict(list))

    def note(label, marks, case=None, right=False):
        """Count our marks, and the peers' answers if they can be given the case."""
        for question, mark in marks.items():
            tally[question]["compare"].append(mark)
            if not mark:
                print(f"missed: {question}: {label}")
        for name, accepts in peers.items() if case and marks else ():
            tally[next(iter(marks))][name].append(accepts(*case) == right)

    chosen = [network for batch in options.batch for network in BATCHES[batch]]
    for seed, scale in itertools.product(options.seeds, SCALES):
        point = f"seed {seed}, scale {scale}"
        for network, named in itertools.product(chosen, (True, False)):
            args = network.arguments(seed, scale)
            label = f"{network.name}, {point}, {'named' if named else 'bare'}"
            passed = tm.compare(*network.functions(None, named), *args).verdict == "pass"
            case = None if named else (*network.functions(None, named), args)
            note(label, {"right gradient passed": passed}, case, right=True)
            for mistake in network.kinds:
                case = None if named else (*network.functions(mistake, named), args)
                note(f"{mistake} in {label}", score(network, mistake, named, args)[0], case)
        for network, changes in HARD if "first" in options.batch else ():
            loss, hand, args = case = hard_case(network, changes, seed, scale)
            label = f"{network.name}, {', '.join(change.__name__ for change in changes)}, {point}"
            note(
                label,
                {"hard right gradient passed": tm.compare(loss, hand, *args).verdict == "pass"},
                case,
                right=True,
            )

    checkers = ["compare", *peers]
    print(f"\n{sum(len(network.kinds) for network in chosen)} mistakes in {len(chosen)} networks\n")
    print("| | " + " | ".join(checkers) + " |\n" + "|---" * (len(checkers) + 1) + "|")
    for question, marks in tally.items():
        cells = [f"{sum(marks[name])} of {len(marks[name])}" if marks[name] else "" for name in checkers]
        print(f"| {question} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
