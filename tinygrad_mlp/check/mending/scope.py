"""What a person could have written at one place in their code: the values and functions in scope there."""

import ast
import copy
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, wraps
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.known import Known
from tinygrad_mlp.check.spelling import DATA, RATE
from tinygrad_mlp.usercode.effects import STRIDED, callee, only_computes
from tinygrad_mlp.usercode.source import TURN, Program, Unit
from tinygrad_mlp.usercode.state import is_own, parts

T = TypeVar("T")

_MOST_ITEMS = 12  # of one container
_COMPUTING_LIBRARIES = ("numpy", "scipy", "math", "torch")
_STEM = re.compile(r"^(f?')[A-Za-z_]+")  # of a key such as 'W' + str(l)
_PRIVATE = re.compile(r"(?<=\.)__\w+\b(?<!__)")  # an attribute that Python renames inside a class
_COUNTING = re.compile(r"(reversed\()?range\((len\(|[^(])*")  # and calling nothing else
_HARMLESS = {"len", "float", "sqrt", "exp", "log", "tanh", "maximum", "where", "sum", "dot", "power"}
_COUNT = re.compile(r"(.*\.)?(m|n|N|M|B|bs|.*(batch|sample|example|train|data|num|size|len|count).*)")


def numbers_of(value: Any) -> Array | None:
    """A number, an array or a tensor of any library as an array; None for anything else."""
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        value = value.detach().numpy()
    if not isinstance(value, int | float | np.ndarray | np.generic):
        return None
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind == "O"
        and all(isinstance(x, int | float) for x in np.ravel(value))
    ):
        return np.array(value, float)
    return array if (array := np.asarray(value)).dtype.kind in "fiub" else None


class Scope:
    """The variables of a frame that is running `unit`, while it waits."""

    def __init__(self, frame: FrameType, unit: Unit, program: Program, known: Known) -> None:
        self.locals = dict(frame.f_locals)
        if frame.f_code.co_name in ("<listcomp>", "<dictcomp>") and frame.f_back:
            self.locals = frame.f_back.f_locals | self.locals
        self.variables = frame.f_globals | self.locals
        self.unit, self.program, self.known, self.line = unit, program, known, frame.f_lineno
        self.nodes = unit.nodes
        self.answers: dict[Any, Any] = {}  # for `once_for_a_scope`
        self._writers = [f"{other.name}(" for other in program.functions if _writes_in_place(other)]
        self._writers.append("out=")
        self._every_node = [node for other in program.functions for node in other.nodes]
        self.np = next((name for name, x in self.variables.items() if x is np), "")
        self.np += "." if self.np else ""

    def value(self, text: str) -> Any:
        if STRIDED in text:
            raise ValueError("Only a compiled copy checks its bounds.")
        text = _PRIVATE.sub(rf"_{self.unit.owner.lstrip('_')}\g<0>", text) if "__" in text else text
        if not any(name in text for name in self._writers):
            return eval(_compiled(text), self.variables)
        saved = [(x, x.copy()) for x in self.arrays.values() if x.flags.writeable]
        try:
            return copy.copy(eval(_compiled(text), self.variables))
        finally:
            for x, contents in saved:
                x[...] = contents

    def numbers(self, text: str) -> Array | None:
        try:
            return numbers_of(self.value(text))
        except Exception:  # such as an index that is out of range here
            return None

    def attribute(self, text: str) -> Any:
        with suppress(Exception):  # as in `numbers`
            return self.value(text) if re.fullmatch(r"[\w.]+", text) else None
        return None

    def keys(self, text: str) -> list[str]:
        with suppress(Exception):  # as in `numbers`
            return [key for key in self.value(text) if isinstance(key, str)][: 4 * _MOST_ITEMS]
        return []

    @cached_property
    def convolves(self) -> bool:
        return any(
            re.search("conv|correl|flip|rot|kernel|filter", s.text.lower()) for s in self.unit.statements
        )

    def times(self, a: str, b: str) -> str:
        """Entry by entry, which `*` is not for an `np.matrix`."""
        return f"{self.np}multiply({a}, {b})" if self._has_matrices else f"{a} * {b}"

    def squared(self, a: str) -> str:
        return f"{self.np}square({a})" if self._has_matrices else f"{a} ** 2"

    @cached_property
    def _has_matrices(self) -> bool:
        return any(isinstance(self.value(text), np.matrix) for text in self.arrays)

    def has_the_word(self, word: str) -> bool:
        return any(getattr(node, "attr", "") == word for node in self.nodes)

    def sums(self, ndim: int) -> list[str]:
        """The options that a sum of so many axes may have."""
        every = [axes for k in range(1, min(ndim, 5)) for axes in itertools.combinations(range(ndim), k)]
        spelled = [f", axis={axes if axes[1:] else axes[0]}" for axes in every or [(0,)]]
        return [*(axis + kept for axis in spelled for kept in ("", ", keepdims=True")), ""]

    def may_edit(self, node: ast.Call) -> bool:
        """Whether the call is known only to compute, so that its arguments may be changed."""
        if only_computes(node):
            return True
        with suppress(Exception):
            f = self.value(ast.unparse(node.func))
            f = f.__func__ if isinstance(f, MethodType) else f
            home = getattr(f, "__module__", None) or type(f).__module__
            own = is_own(f if isinstance(f, FunctionType) else type(f))
            return own or home.partition(".")[0] in _COMPUTING_LIBRARIES or isinstance(f, np.vectorize)
        return False

    @cached_property
    def _names(self) -> list[str]:
        used = [node.id for node in self.nodes if isinstance(node, ast.Name)]
        # A script's variables are globals, and the mistake may have been to leave one out.
        kinds = (float, np.ndarray) if self.unit.name == TURN else float
        others = [n for n, x in self.variables.items() if isinstance(x, kinds) or DATA.fullmatch(n)]
        names = dict.fromkeys([*self.locals, *used, *others])
        return [n for n in names if n in self.variables and n.isidentifier() and n[:2] not in ("_", "__")]

    @cached_property
    def values(self) -> dict[str, Array]:
        """By their spelling: variables, what those hold, and the function's own look-ups."""
        spellings = [text for name in self._names for text in self._inside(name, self.variables[name], 2)]
        spellings += _look_ups(self.unit).values()
        found = {text: self.numbers(text) for text in dict.fromkeys(spellings)}
        return {text: x for text, x in found.items() if x is not None}

    def _inside(self, text: str, x: Any, depth: int) -> Iterator[str]:
        yield text
        if isinstance(x, np.ndarray):
            yield from (text + index for index in self._turns_over(x.shape))
            entries = [f"{text}[{k}]" for k in range(len(x))] if x.ndim and x.size <= 4 else []
            yield from entries * any(entry in _look_ups(self.unit).values() for entry in entries)
        if not depth or isinstance(x, ModuleType | type | FunctionType | MethodType) or np.isscalar(x):
            return
        if isinstance(x, list | tuple | dict):
            named = [repr(key) for key in x if isinstance(key, str)] if isinstance(x, dict) else []
            keys = list(self._indices) or list(map(str, range(min(len(x), _MOST_ITEMS))))
            keys += ["-1"] * isinstance(x, list)
            # With `cache["A" + str(l)]` in the code, `cache["Z" + str(l)]` is one slip away.
            stems = dict.fromkeys(key.strip("'").rstrip("0123456789") for key in named if key[-2].isdigit())
            keys += [
                _STEM.sub(rf"\g<1>{stem}", key)
                for key in self._computed_keys
                for stem in stems
                if stem.isidentifier()
            ]
            yield from (f"{text}[{key}]" for key in [*keys, *named[: 4 * _MOST_ITEMS]])
            if isinstance(x, list) and x and is_own(type(x[0])):  # an object for each layer or time step
                for key in sorted(self.counters.intersection(keys)):
                    yield from self._inside(f"{text}[{key}]", x[0], 1)
        elif is_own(type(x)):
            for name, part in parts(x).items():
                yield from self._inside(f"{text}.{self._as_written(name)}", part, depth - 1)

    def _turns_over(self, shape: tuple[int, ...]) -> list[str]:
        """`[i]` and `[i, j]`, for the loops around here that go along an array's first axes."""
        along = [[name for name, n in self._ranges.items() if n == side] for side in shape]
        ways = [*itertools.product(*along[:1]), *itertools.product(*along)] if shape else []
        return [f"[{', '.join(way)}]" for way in dict.fromkeys(ways) if len(set(way)) == len(way)]

    @cached_property
    def _ranges(self) -> dict[str, Any]:
        """How far each counter goes."""
        found = {}
        for loop in [x for x in ast.walk(self.unit.function) if isinstance(x, ast.For)]:
            text = re.sub(r"^enumerate\((.*)\)$", r"range(len(\1))", ast.unparse(loop.iter))
            counter = getattr(loop.target, "elts", [loop.target])[0]
            if loop.lineno <= self.line <= (loop.end_lineno or 0) and _COUNTING.fullmatch(text):
                with suppress(Exception):  # as in `numbers`
                    found[ast.unparse(counter)] = max(self.value(text)) + 1
        return found

    def _as_written(self, attribute: str) -> str:
        return re.sub(rf"^_{self.unit.owner.lstrip('_')}(?=__)", "", str(attribute))

    @cached_property
    def _indices(self) -> list[str]:
        """`l`, and `l][t` for two in a row."""
        picks = [node for node in _look_ups(self.unit) if _picks_one(node)]
        single = [ast.unparse(x.slice) for x in picks]
        twice = [(x.value.slice, x.slice) for x in picks if _picks_one(x.value)]
        double = ["][".join(map(ast.unparse, pair)) for pair in twice]
        return list(dict.fromkeys([*single, *(x for x in double if "'" not in x)]))[:_MOST_ITEMS]

    @cached_property
    def _computed_keys(self) -> list[str]:
        slices = [x.slice for x in self._every_node if isinstance(x, ast.Subscript)]
        keys = (ast.unparse(x) for x in slices if isinstance(x, ast.BinOp | ast.JoinedStr))
        return list({_STEM.sub(r"\1", key): key for key in keys if _STEM.match(key)}.values())[:_MOST_ITEMS]

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {text: x for text, x in self.values.items() if x.ndim}

    @cached_property
    def longest_side(self) -> int:
        return max((max(x.shape) for x in self.arrays.values()), default=1)

    @cached_property
    def scalars(self) -> dict[str, float]:
        return {text: x.item() for text, x in self.values.items() if not x.ndim and x.dtype != bool}

    @cached_property
    def rates(self) -> list[str]:
        return [name for name in self.scalars if RATE.fullmatch(name.rpartition(".")[2])]

    @cached_property
    def counts(self) -> dict[str, float]:
        """Spellings of what could be the `m` of a 1/m, the likeliest for each number."""
        named = {
            text: self.scalars[text]
            for text in sorted(self.scalars, key=lambda text: "." in text)
            if _COUNT.fullmatch(text) and "shape" not in text
        }
        plain = {text: x for text, x in self.arrays.items() if "[" not in text}
        sides = {f"{text}.shape[{i}]": n for text, x in plain.items() for i, n in enumerate(x.shape)}
        sizes = {f"{text}.size": x.size for text, x in plain.items()}
        images = {text: x for text, x in plain.items() if x.ndim > 2 and x.size}
        sizes |= {
            f"({text}.size // {text}.shape[{i}])": x.size // x.shape[i]
            for text, x in images.items()
            for i in (1, -1)
        }
        found: dict[float, str] = {}
        for text, count in (named | sides | self.lengths | sizes).items():
            if count > 1 and count == round(count):
                found.setdefault(count, text)
        return {text: count for count, text in found.items()}

    @cached_property
    def lengths(self) -> dict[str, int]:
        return {f"len({name})": len(x) for name, x in self.locals.items() if isinstance(x, list)}

    @cached_property
    def counters(self) -> set[str]:
        """The variables of the function's loops."""
        loops = [x for x in ast.walk(self.unit.function) if isinstance(x, ast.For | ast.comprehension)]
        names = {x.id for loop in loops for x in ast.walk(loop.target) if isinstance(x, ast.Name)}
        return {name for name in names if not name.startswith("__")}

    @cached_property
    def unread(self) -> set[str]:
        """Variables that the function sets and never reads, as when the term that did was left out."""
        names = [x for x in self.nodes if isinstance(x, ast.Name)]
        return {x.id for x in names} - {x.id for x in names if isinstance(x.ctx, ast.Load)}

    def follows_the_loop(self, text: str) -> bool:
        """Not so for `W[2]` in a function that goes through the layers, as it serves one turn only."""
        return not (self.counters and "[" in text) or not self.counters.isdisjoint(re.findall(r"\w+", text))

    @cached_property
    def switches(self) -> list[str]:
        """The words that the code compares something with, as in `activation == "relu"`."""
        tests = [x for x in self._every_node if isinstance(x, ast.Compare)]
        words = [getattr(side, "value", None) for test in tests for side in test.comparators]
        return [word for word in dict.fromkeys(words) if isinstance(word, str)]

    @cached_property
    def settings(self) -> list[str]:
        """Spellings of one of the `switches`, as `self.activations[l - 1]` is of "relu"."""
        spellings = [text for name in self._names for text in self._inside(name, self.variables[name], 1)]
        lists = [text for text in spellings if isinstance(self.attribute(text), list | tuple)]
        spellings += [
            f"{text}[{i}{step}]" for text in lists for i in sorted(self.counters) for step in ("", " - 1")
        ]
        found = []
        for text in dict.fromkeys(spellings):
            with suppress(Exception):  # as in `numbers`
                found += [text] * (isinstance(word := self.value(text), str) and word in self.switches)
        return [text for text in found if self.follows_the_loop(text)]

    @cached_property
    def differences(self) -> dict[str, Array]:
        """Those that the function spells out somewhere, such as `(out - y)`."""
        nodes = [x for x in self.nodes if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Sub)]
        texts = [
            f"({ast.unparse(x)})" for x in nodes if not any(isinstance(y, ast.Call) for y in ast.walk(x))
        ]
        return {text: x for text in texts if (x := self.numbers(text)) is not None}

    @cached_property
    def formulas(self) -> list[str]:
        """What the other functions assign or return, if it only computes."""
        others = [s.node for s in self.program.statements if s.unit is not self.unit and not s.is_header]
        values = [
            x.value
            for x in others
            if isinstance(x, ast.Assign | ast.Return)
            if isinstance(x.value, ast.BinOp | ast.Call)
        ]
        return list(dict.fromkeys(ast.unparse(x) for x in values if _is_plain(x)))

    @cached_property
    def factors(self) -> list[str]:
        """Single numbers that the code works out somewhere, such as `np.sqrt(d)` and `(1 - rate)`."""
        nodes = [x for x in self._every_node if isinstance(x, ast.BinOp | ast.Call)]
        texts = dict.fromkeys(text for x in nodes if _is_plain(x) and len(text := ast.unparse(x)) < 40)
        values = {
            x.item(): text
            for text in list(texts)[::-1]
            if (x := self.numbers(text)) is not None and not x.ndim
        }
        roots = [f"{self.np}sqrt({count})" for count in self.counts]
        return [
            f"({text})" if " " in text else text for x, text in values.items() if isinstance(x, float)
        ] + roots

    @cached_property
    def written(self) -> list[float]:
        """The floats that the code spells out, anywhere."""
        return [x.value for x in self._every_node if isinstance(x, ast.Constant) and type(x.value) is float]

    @cached_property
    def _small_numbers(self) -> dict[str, float]:
        return self.scalars | {repr(x): x for x in self.written}

    @cached_property
    def leaks(self) -> list[str]:
        """What may be a leaky relu's slope."""
        return [text for text, x in self._small_numbers.items() if 0.001 <= x <= 0.3][:4]

    @cached_property
    def epsilons(self) -> list[str]:
        return [
            text for text, x in self._small_numbers.items() if 0 < x <= (0.1 if "eps" in text else 0.001)
        ][:3]

    @cached_property
    def axis_orders(self) -> list[tuple[int, ...]]:
        """Those that the code's transposes spell out."""
        calls = [
            ast.unparse(x) for x in self._every_node if isinstance(x, ast.Call) and callee(x) == "transpose"
        ]
        written = [re.search(r"((\d, )+\d)[])]+$", text) for text in calls]
        orders = [tuple(map(int, found[1].split(","))) for found in written if found]
        return [order for order in dict.fromkeys(orders) if sorted(order) == list(range(len(order)))]

    @cached_property
    def functions(self) -> dict[str, list[inspect.Parameter]]:
        """The person's own functions and methods that return something, with their parameters."""
        found = dict(self.variables)
        objects = {name: x for name in self._names if is_own(type(x := self.variables[name]))}
        inner = {f"{name}.{key}": part for name, x in objects.items() for key, part in parts(x).items()}
        # Such as a layer's activation, whose derivative is a method.
        for name, x in (objects | {name: x for name, x in inner.items() if ACTIVATION.search(name)}).items():
            if is_own(type(x)):
                methods = [key for kind in type(x).__mro__ for key in parts(kind) if not key.startswith("__")]
                found |= {
                    f"{name}.{self._as_written(key)}": inspect.getattr_static(x, key)
                    for key in [*methods, *parts(x)]
                    if isinstance(key, str)
                }
        short = {
            f.__code__.co_name
            for unit, functions in self.program.functions.items()
            for f in functions
            if _is_formula(unit)
        }
        signatures = {}
        for text, f in found.items():
            f = getattr(f, "__func__", f) if isinstance(f, MethodType | staticmethod) else f
            is_another = isinstance(f, FunctionType) and f not in self.program.functions[self.unit]
            if is_another and is_own(f) and (f.__name__ in short or self._is_unseen(f)):
                signatures[text] = list(inspect.signature(self.value(text)).parameters.values())
        return signatures

    def _is_unseen(self, f: FunctionType) -> bool:
        """A helper that nothing calls any more, as when its call was the thing forgotten."""
        unit = next(iter(Program([f]).functions), None)
        return unit is not None and _is_formula(unit)


def once_for_a_scope(f: Callable[..., T]) -> Callable[..., T]:
    """A cache that ends with the scope. One in a module would keep the person's arrays after the check."""

    @wraps(f)
    def cached(scope: Scope, *args: str) -> T:
        if (f, args) not in scope.answers:
            scope.answers[f, args] = f(scope, *args)
        answer: T = scope.answers[f, args]
        return answer

    return cached


@lru_cache(maxsize=256)
def _writes_in_place(unit: Unit) -> bool:
    """As `x[x > 0] = 1` in a relu's derivative does, which must not reach the other edits on trial."""
    stores = [x for x in unit.nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)]
    outs = [x for x in unit.nodes if isinstance(x, ast.keyword) and x.arg == "out"]
    return bool(stores or outs) or any(isinstance(x, ast.AugAssign) for x in unit.nodes)


@lru_cache(maxsize=4096)
def _is_plain(node: ast.AST) -> bool:
    return all(callee(x) in _HARMLESS for x in ast.walk(node) if isinstance(x, ast.Call))


@lru_cache(maxsize=16384)
def _compiled(text: str) -> CodeType:
    return compile(f"({text})", "<edit>", "eval")


@lru_cache(maxsize=256)
def _look_ups(unit: Unit) -> dict[Any, str]:
    return {node: ast.unparse(node) for node in unit.nodes if _is_look_up(node)}


def _picks_one(node: Any) -> bool:
    return isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Tuple | ast.Slice)


def _is_look_up(node: ast.AST) -> bool:
    """`self.W[l]` or `cache["A" + str(l)]`, which can be evaluated without any effect."""
    calls = [x for x in ast.walk(node) if isinstance(x, ast.Call)]
    is_transpose = getattr(node, "attr", "") == "T"
    return (
        isinstance(node, ast.Attribute | ast.Subscript)
        and not is_transpose
        and all(getattr(x.func, "id", "") in ("str", "len", "range") for x in calls)
    )


@lru_cache(maxsize=256)
def _is_formula(unit: Unit) -> bool:
    """Whether a function only works out a value, so that calling it on trial can do no harm."""
    nodes = list(ast.walk(unit.function))
    stores = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    errors = [x.exc for x in nodes if isinstance(x, ast.Raise)]
    calls = [x for x in nodes if isinstance(x, ast.Call) and not only_computes(x) and x not in errors]
    returns = isinstance(unit.function, ast.Lambda) or any(isinstance(x, ast.Return) for x in nodes)
    own_calls = all(ACTIVATION.search(ast.unparse(x.func)) for x in calls)
    plain = not any(isinstance(x, ast.Global | ast.While) for x in nodes) and not unit.unchecked_lines
    return returns and own_calls and plain and not stores and len(unit.statements) <= 8


ACTIVATION = re.compile(
    r"sig(?!n)|tanh|relu|elu|logistic|softplus|activ|(?<![a-z])act(?![a-z])|nonlin|prime|deriv|transfer",
    re.IGNORECASE,
)
