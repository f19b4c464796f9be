"""One run of a user's function on the tape, in float64, under the user's own names."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.array.exits import AS_NUMBER
from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.records import ancestors, descendants
from tinygrad_mlp.autograd.transforms.recording import Differentiating
from tinygrad_mlp.usercode.origins import Origin

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Entry:
    """An argument, or something inside one. `path` is the argument's name, then the keys that lead to it."""

    name: str
    path: Path
    value: Any


@dataclass(frozen=True)
class Run:
    """The tape of one call. `named` holds the varied entries, which are its leaves, and the intermediates."""

    entries: list[Entry]
    named: dict[str, Node]
    root: Node | None  # None if the result does not depend on the varied entries
    value: Any
    origins: dict[Node, Origin] = field(default_factory=dict)  # the variables that held records

    @property
    def nodes(self) -> list[Node]:
        """The records behind the result, in execution order."""
        return ancestors([] if self.root is None else [self.root])

    @property
    def ends(self) -> list[Node]:
        """The named records and the result. An intermediate need not lead to the result."""
        return [*self.named.values(), *filter(None, [self.root])]

    def moved_to(self, new: Mapping[Node, Node]) -> "Run":
        """The run on another tape, which has a record in `new` for each of these."""
        return replace(
            self,
            named={name: new[node] for name, node in self.named.items()},
            root=self.root and new[self.root],
            origins={new[node]: origin for node, origin in reversed(self.origins.items()) if node in new},
        )

    def confined_to(self, sources: Iterable[Node]) -> "Run":
        """The run with all that `sources` do not affect as constants. Only affected records are changed."""
        active = descendants(sources, ancestors(self.ends))
        for node in active:
            node.parents = [parent if parent in active else None for parent in node.parents]
        named = {name: node for name, node in self.named.items() if node in active}
        return replace(self, named=named, root=self.root if self.root in active else None)


class _Noting(Differentiating):
    """Lets a recorded value become a number, as in `return float(loss)`, and notes which did."""

    def __init__(self) -> None:
        self.converted: set[Node] = set()

    def leave(self, x: Tensor, use: str) -> None:
        if use != AS_NUMBER:
            super().leave(x, use)
        elif (node := x._current_node()) is not None:
            self.converted.add(node)


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """What `f` calls its first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # written in C
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"arg{i}" for i in range(len(names), count)]


def spelled(path: Path) -> str:
    """`("layers", 0, "W")` as `layers[0].W`."""
    return str(path[0]) + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path[1:])


def endings(path: Path) -> list[str]:
    """The names that an entry could go by, shortest first."""
    return [spelled(path[i:]) for i in reversed(range(len(path))) if i == 0 or isinstance(path[i], str)]


def entries_of(named: dict[Any, Any]) -> list[Entry]:
    """Everything in these containers, in order, each named by the shortest unique ending of its path."""
    leaves, structure = tree.flatten(dict(named))
    paths = list(tree.paths(structure))
    choices = [endings(path) for path in paths]
    uses = Counter(name for names in choices for name in names)
    names = [next((name for name in names if uses[name] == 1), names[-1]) for names in choices]
    return [Entry(*fields) for fields in zip(names, paths, leaves, strict=True)]


def with_arrays(data: Any) -> Any:
    """`data` with Tensors, and lists that spell a float array, as arrays."""
    if isinstance(data, Tensor):
        return data.detach().numpy()
    if type(data) is list and data:
        items = [with_arrays(item) for item in data]
        leaves = tree.flatten(data)[0]
        numbers = all(isinstance(x, int | float) for x in leaves) and any(
            isinstance(x, float) for x in leaves
        )
        rectangular = numbers and all(isinstance(item, list | int | float) for item in data)
        return np.array(data) if rectangular and _is_rectangular(data) else items
    if isinstance(data, dict):
        return {key: with_arrays(item) for key, item in data.items()} if type(data) is dict else data
    return tuple(map(with_arrays, data)) if type(data) is tuple else data


def _is_rectangular(rows: list[Any]) -> bool:
    return all(isinstance(x, int | float) for x in np.array(rows, dtype=object).flat)


def entries_of_call(f: Callable[..., Any], args: Sequence[Any]) -> list[Entry]:
    return entries_of(dict(zip(argument_names(f, len(args)), args, strict=True)))


def holds_floats(value: Any) -> bool:
    return isinstance(value, float) or (hasattr(value, "__array__") and np.asarray(value).dtype.kind == "f")


def split_result(result: Any) -> tuple[Any, dict[Any, Any]]:
    """A function's value, and the intermediates that it names."""
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict):
        return result[0], result[1]
    if result is None or isinstance(result, tuple | dict):
        found = "None. Is a return missing?" if result is None else f"a {type(result).__name__}."
        raise TypeError(f'Return a value, or (value, {{"Z1": Z1, ...}}) to name intermediates. Got {found}')
    return result, {}


def record(f: Callable[..., Any], args: Sequence[Any], vary: Container[str] | None = None) -> Run:
    """Run `f(*args)` on copies, with the entries named in `vary` (by default, all floats) as float64 leaves.

    >>> run = record(lambda params, x: (params["w"] * x).sum(), ({"w": np.ones(2)}, np.arange(2)))
    >>> list(run.named), [node.op.name for node in run.nodes if node.op]
    (['w'], ['multiply', 'sum'])
    """
    args = with_arrays(tuple(args))
    entries = entries_of_call(f, args)
    leaves: dict[str, Node] = {}
    given = []
    for entry in entries:
        value = entry.value
        if holds_floats(value) if vary is None else entry.name in vary:
            array = np.array(value, np.float64)
            array = array if hasattr(value, "__len__") else array[()]  # `rate *= 2` must not write in place
            # A record while `f` runs, since `f` may write to its argument and nobody may write to a leaf.
            leaves[entry.name] = Node(ops.copy_op, [array], {}, [None], array)
            value = wrap(array, leaves[entry.name])
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = value.astype(np.float64)
        else:
            value = copy.deepcopy(value)
        given.append(value)
    with switched(recording=True, runner=EAGER), _Noting() as noting, np.errstate(all="ignore"):
        value, intermediates = split_result(f(*tree.unflatten(tree.flatten(args)[1], given)))
        value = ops.stack(value) if isinstance(value, list) else value
        root = _root(value, noting.converted)
        named = leaves | _recorded(intermediates, leaves)
    for leaf in leaves.values():
        leaf.op, leaf.inputs, leaf.parents = None, (), ()
    # A Tensor that `f` captures is a constant here, and the tape behind it is not ours to change.
    run = Run(entries, named, root, with_arrays(value)).confined_to(leaves.values())
    for name, node in reversed(run.named.items()):
        node.name = name
    return run


def with_their_names(run: Run) -> dict[Node, str]:
    """A name of its own for each record behind the result that a variable held: `A`, then `A_2`."""
    taken = Counter(
        {*run.named, *(entry.name for entry in run.entries), *(n.name for n in run.nodes if n.name)}
    )
    names = {}
    for node in run.nodes:
        if node.op is not None and not node.name and (origin := run.origins.get(node)):
            taken[origin.name] += 1
            names[node] = origin.name if taken[origin.name] == 1 else f"{origin.name}_{taken[origin.name]}"
    return names


def _root(value: Any, converted: set[Node]) -> Node | None:
    """The record of a function's value, given the records that it turned into Python numbers."""
    if not converted:
        return value._current_node() if isinstance(value, Tensor) else None
    # `return float(loss)` loses nothing. At 0 and ±1 it cannot be told from 2 * float(x) or float(x) ** 2.
    last = converted.pop()
    if not converted and isinstance(value, float) and value == last.out and abs(value) not in (0, 1):
        return last
    raise TapeError("float() or .item() took a recorded value off the tape. Use it only on the final result.")


def _recorded(intermediates: dict[Any, Any], leaves: dict[str, Node]) -> dict[str, Node]:
    nodes = {
        e.name: e.value._current_node() for e in entries_of(intermediates) if isinstance(e.value, Tensor)
    }
    return {name: node for name, node in nodes.items() if node is not None and name not in leaves}
