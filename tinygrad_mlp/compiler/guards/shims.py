"""Wires that need to see their arguments: built-ins that take a name or a type, imports, loggers, entropy."""

import builtins
import functools
import io
import os
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tinygrad_mlp.autograd.transforms.scan import scan
from tinygrad_mlp.compiler.guards import facts, places
from tinygrad_mlp.compiler.guards.bytecode import IMPORT
from tinygrad_mlp.compiler.guards.owners import OUTSIDE
from tinygrad_mlp.compiler.guards.wires import Detour, unwired
from tinygrad_mlp.graph.standin import StandIn, real_type

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.guards.watch import Watch

_UNSEEDED = "an unseeded random generator", "whose numbers differ at each call"


class _Type(Detour):
    """`type`, for code that must not tell a stand-in from what it stands for."""

    __slots__ = ()

    def __getitem__(self, kind: Any) -> Any:
        return type[kind]


def _type(original: Any, *args: Any, **kwargs: Any) -> Any:
    scope = sys._getframe(1).f_globals
    if len(args) == 3:
        args = args[0], tuple(map(unwired, args[1])), {"__module__": scope.get("__name__"), **args[2]}
    if len(args) != 1:
        return original(*args, **kwargs)
    kind = original(_real(args[0]))
    return scope.get("type", kind) if kind is type else kind  # for `type(A) is type`


def _real(x: Any) -> Any:
    """An object of the type that eager code would have."""
    if type(x) is not StandIn:
        return unwired(x)
    return x._value if (kind := real_type(x)) is type(x._value) else kind()


def _isinstance(original: Any, x: Any, kinds: Any) -> Any:
    return original(_real(x), kinds)


class Shims:
    def __init__(self, watch: "Watch") -> None:
        self._watch = watch
        self._laid: set[str] = set()
        self._entropy: dict[object, str] = {}  # the line of each draw that may be in use

    def for_function(self, value: Any) -> Any:
        """What stands in for this function while tracing, if anything does."""
        if value is getattr or value is hasattr or value is setattr or value is delattr:
            return Detour(value, self._by_name)
        if value is scan:
            return Detour(value, self._watch.steps.scan)
        if value is isinstance:
            return Detour(value, _isinstance)
        return _Type(value, _type) if value is type else None

    def _by_name(self, function: Callable[..., Any], holder: Any, name: Any, *rest: Any) -> Any:
        """The name comes from watched state, so a later call will ask for the same one."""
        watch, word = self._watch, f"{name}=" if function in (setattr, delattr) else str(name)
        if type(holder) is StandIn and (function is hasattr or not hasattr(_real(holder), name)):
            return function(_real(holder), name, *rest)
        if watch.is_traced() and watch.reach.mention(holder, word):
            watch.extend(lambda: None)
        return function(holder, name, *rest)

    def lay_standing_wires(self) -> None:
        """Wire the ways by which a pure package may reach the outside, each once it is within reach."""
        reach, logging = self._watch.reach, sys.modules.get("logging")
        for module in builtins, io:
            self._wire(module, "open", self._opening)
        self._wire(random, "_urandom", self._drawing)
        self._wire(sys.modules.get("numpy.random.bit_generator"), "randbits", self._numpy_entropy)
        if "random" in reach.packages:
            self._wire(random.Random, "seed", self._seeding)
        if IMPORT in reach.users_words:
            self._wire(builtins, "__import__", self._importing)
        if logging and "logging" in reach.packages:
            self._wire(logging.Logger, "isEnabledFor", self._asking_logger)
            self._wire(logging.Logger, "getEffectiveLevel", self._asking_logger)
            self._wire(logging.Logger, "handle", None)

    def _wire(self, holder: Any, name: str, around: Callable[..., Any] | None) -> None:
        """Call `around(original, ...)` in place of a function. Without it, the function is forbidden."""
        if holder is None or (label := f"{holder.__name__}.{name}") in self._laid:
            return
        self._laid.add(label)
        place = places.attribute(self._watch.source, holder, name)
        if around is None:
            return self._watch.forbid(label, place)
        self._watch.wire(place, Detour(place.read(), around))

    def _opening(self, original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """A library may load the tables that it came with."""
        if (line := self._watch.calling_line()) is not None and "site-packages" not in str(file):
            self._watch.stop("open", OUTSIDE, line)
        return original(file, *args, **kwargs)

    def _importing(self, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        module, watch = original(name, *args, **kwargs), self._watch
        if watch.is_traced() and sys._getframe(1).f_code in watch.reach.codes:
            watch.extend(lambda: watch.reach.imported(module))
        return module

    def _asking_logger(self, original: Any, logger: Any, *level: int) -> Any:
        watch, ask = self._watch, functools.partial(original, logger, *level)
        if watch.calling_line() is not None:
            watch.reach.facts.append(facts.answer(watch.source, f"the level of logger {logger.name}", ask))
        return ask()

    def _drawing(self, original: Any, size: int) -> Any:
        if (line := self._watch.calling_line()) is not None:
            self._entropy[object()] = line
        return original(size)

    def _seeding(self, original: Any, generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        if a is None:
            self._drawing(bytes, 0)
        return original(generator, a, *args, **kwargs)

    def _numpy_entropy(self, original: Any, bits: int) -> int:
        """`RandomState(0)` draws entropy too, but has dropped it by the time that it returns."""
        if (line := self._watch.calling_line()) is None:
            return original(bits)  # type: ignore[no-any-return]
        in_use, born = self._entropy, _position(sys._getframe(1))

        class Entropy(int):
            def __del__(self) -> None:
                if _position(sys._getframe(1)) == born:
                    del in_use[key]

        key = object()
        in_use[key] = line
        return Entropy.from_bytes(os.urandom(bits // 8))

    def check_entropy(self) -> None:
        for line in self._entropy.values():
            self._watch.stop(*_UNSEEDED, line)


def _position(frame: Any) -> tuple[Any, int]:
    return frame.f_code, frame.f_lasti
