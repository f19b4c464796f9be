"""What the rest of a person's code says about an edit. Several may pass, and this tells them apart."""

import re
from collections import Counter
from functools import lru_cache

from tinygrad_mlp.check.mending.kinds import spells_a_slope
from tinygrad_mlp.check.mending.order import assigned_in
from tinygrad_mlp.check.mending.parentheses import unmarked
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.source import Program, Statement

_CURVE = re.compile("sigm|tanh|relu")
_LOOK_UP = re.compile(r"(\w)\w* *= *[\w.]+(?:\[f?['\"]|\.)(\w)[^*/@,]*")
_VARIABLE = re.compile(r"(?<![\w.])(?:self\.)?[A-Za-z_]\w*(?:\[.\w+['\"]\])?")


class Habits:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._forms = Counter(_form(program.text(statement)) for statement in program.statements)
        self._texts = Counter(statement.text for statement in program.statements)
        self._read = {statement: _read(program.text(statement)) for statement in program.statements}
        self._parameters = {
            unit.name: [x.arg.rstrip("0123456789") for x in unit.function.args.args if x.arg != "self"]
            for unit in program.functions
        }
        self._unshared: dict[Statement, tuple[set[str], set[str]]] = {}

    def cost(self, edit: Edit) -> float:
        names = self._of_its_arguments(edit) + _of_its_initial(edit)
        return self._of_its_form(edit) + self._of_its_variables(edit) + _of_its_function(edit) + names

    def _of_its_arguments(self, edit: Edit) -> float:
        """People give `y` to the parameter called `y`."""
        before, after = (
            self._named_in_place(text) for text in (self.program.text(edit.statement), edit.text)
        )
        return 0.4 * min(max(before - after, -1), 2)

    def _named_in_place(self, text: str) -> int:
        count = 0
        for name, parameters in self._parameters.items():
            for given in re.findall(rf"\b{name}\(([^()]*,[^()]*)\)", unmarked(text)):
                words = [re.sub(r"^.*\.|\d+$", "", x.strip()) for x in given.split(",")]
                count += sum(word == parameter for word, parameter in zip(words, parameters, strict=False))
        return count

    def _of_its_form(self, edit: Edit) -> float:
        """People write like steps alike."""
        old, new = _form(self.program.text(edit.statement)), _form(edit.text)
        cost = 0.4 * (self._texts[edit.statement.text] > 1 and "return" not in edit.statement.text)
        cost -= 0.3 * (old not in self._forms)  # a second slip in one line is likelier than one in another
        alike = (self._forms[old] > 1) + (self._forms[old] > 2 and is_a_step(edit.statement.node))
        return cost if old == new else cost + 0.3 * alike - 0.3 * (new in self._forms)

    def _of_its_variables(self, edit: Edit) -> float:
        """People use what they compute, and call the functions that they write."""
        statement = edit.statement
        if statement not in self._unshared:
            own = statement.unit.statements
            assigned = {name for s in own for name in assigned_in(s.node)}
            assigned |= {x.arg for x in statement.unit.function.args.args if x.arg != "self"}
            elsewhere = {name for s in own if s is not statement for name in self._read[s]}
            helpers = {x for unit in self.program.functions for x in (unit.name, f"self.{unit.name}")}
            helpers -= {name for s, names in self._read.items() if s is not statement for name in names}
            lonely = (assigned - elsewhere) | helpers | self._just_worked_out(statement)
            self._unshared[statement] = lonely, self._read[statement]
        lonely, before = self._unshared[statement]
        after = _read(edit.text)
        return 0.5 * len(lonely & before - after) - 0.3 * bool(lonely & after - before)

    def _just_worked_out(self, statement: Statement) -> set[str]:
        """What it alone reads of the statements before it, though their variables serve again."""
        own, found = statement.unit.statements, set[str]()
        for s in own[: own.index(statement)]:
            found = found - self._read[s] | set(_targets(s.text))
        later = {name for s in own[own.index(statement) + 1 :] for name in self._read[s]}
        return found - (later - set(_targets(statement.text)))


def _targets(text: str) -> list[str]:
    return re.findall(rf"^({_VARIABLE.pattern}) *=(?!=)", text)


def _of_its_function(edit: Edit) -> float:
    """A `tanh_grad` is not mended by making it the sigmoid's, nor by making it take the output."""
    unit = edit.statement.unit
    own, before, after = (set(_CURVE.findall(x.lower())) for x in (unit.name, edit.statement.text, edit.text))
    is_a_slope = len(unit.statements) <= 3 and any(spells_a_slope(s.text) for s in unit.statements)
    return 0.8 * bool((own and after - before - own) or (is_a_slope and before - after))


def _of_its_initial(edit: Edit) -> float:
    """`Zl = cache[f"A{l}"]` passes where the next line wants an `A`, and nobody would write it."""
    old, new = (_LOOK_UP.fullmatch(unmarked(x)) for x in (edit.statement.text, edit.text))
    return 0.6 * bool(old and new and old[1].lower() == old[2].lower() != new[2].lower())


def _read(text: str) -> set[str]:
    target = re.match(r"([\w., ]|\[.\w+['\"]\])+[-+*/]?=(?!=)", text)
    return set(_VARIABLE.findall(text[target.end() :] if target else text))


@lru_cache(maxsize=64)
def _form(text: str) -> str:
    """A statement without its variables' names, or the order of its parts."""
    without_names = re.sub(r"\[[^\[\]:,<>]*\]|\b(self\.)?(?!T\b|axis|keepdims)[A-Za-z_]\w*\b(?!\()", "", text)
    without_names = re.sub(
        r"\d*\.\d+(e-?\d+)?|\d+e-?\d+", "", re.sub(r"(\d)\.0?\b(?!\d)", r"\1", without_names)
    )
    return "".join(sorted(re.sub(r"[\s()\x02\x03]", "", without_names)))
