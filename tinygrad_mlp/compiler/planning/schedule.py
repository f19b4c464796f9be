"""Groups tasks into steps. On the native back end a step is one kernel, into which loops are fused."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.passes.liveness import can_fail
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task

# "loop": elementwise tasks and reductions. "product": a matmul that elementwise tasks follow tile by tile.
# "kernel": any other native task. "numpy": a call of the op's forward.
Kind = Literal["loop", "product", "kernel", "numpy"]
_MOST_FUSED = 96  # tasks in one loop; beyond this, registers spill and compiling slows
_DEFERRED = {"subtract", "multiply", "greater", "less", "equal", "not_equal"}
_CHEAP = {"copy", "astype", "add", "subtract", "multiply", "divide", "negative", "sqrt"}


@dataclass(eq=False)
class Step:
    kind: Kind
    shape: Shape  # without axes of length 1
    head: Task | None = None  # the task of a step that is not a loop
    body: list[Task] = field(default_factory=list)  # run for every entry of `shape`
    axes: Shape | None = None  # those that the reductions in `body` run over
    after: list[Task] = field(default_factory=list)  # run for every result of the reductions
    kept: set[Buffer] = field(default_factory=set)  # results that must reach memory
    freed: list[Buffer] = field(default_factory=list)  # temporaries that no later step uses

    @property
    def tasks(self) -> list[Task]:
        return [*([self.head] if self.head else []), *self.body, *self.after]

    @property
    def reduced_shape(self) -> Shape:
        return tuple(n for i, n in enumerate(self.shape) if i not in (self.axes or ()))


def _core(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _reduced_axes(task: Task) -> Shape | None:
    if task.op.kind != "reduce":
        return None
    long = [i for i, n in enumerate(task.shape) if n != 1]
    return tuple(k for k, i in enumerate(long) if i in task.params["axis"])


def _overlap(a: Place, b: Place) -> bool:
    def span(p: Place) -> tuple[int, int]:
        reach = [(n - 1) * stride for n, stride in zip(p.shape, p.strides, strict=True)]
        return p.offset + sum(r for r in reach if r < 0), p.offset + sum(r for r in reach if r > 0)

    return span(a)[0] <= span(b)[1] and span(b)[0] <= span(a)[1]


class Schedule:
    """Places each task in the step that made its input where it can, so that the input stays in a register.

    An elementwise task with no such step waits, and goes where its own result is used.
    """

    def __init__(self, kinds: dict[Task, Kind]) -> None:
        self.steps: list[Step] = []
        self._kinds = kinds
        self._in_memory = {
            place.buffer for task, kind in kinds.items() if kind != "loop" for place in task.args
        }
        self._step_of: dict[Task, int] = {}
        self._order: dict[Task, int] = {}
        self._writers: dict[Buffer, list[Task]] = defaultdict(list)
        self._readers: dict[Buffer, list[Task]] = defaultdict(list)
        # Each with what waits before it, and the earliest step that they may join.
        self._waiting: dict[Task, tuple[list[Task], int]] = {}
        self._complete: dict[Buffer, tuple[int, int]] = {}  # so many writers are done before this step
        self._outer: set[Task] = set()  # tasks whose result has the reduced shape
        self._last_failure = -1

    def add(self, task: Task, not_before: int = 0) -> None:
        kind = self._kinds[task]
        self._order[task] = len(self._order)
        looped = kind == "loop"
        operands = task.operands() if looped else task.args
        earliest, fused, group = not_before, [], {}
        for place in operands:
            writers = self._writers[place.buffer]
            if looped and len(writers) == 1 and writers[0].out.core() == place:
                if writers[0] in self._waiting:
                    before, start = self._waiting[writers[0]]
                    group.update(dict.fromkeys([*before, writers[0]]))
                    earliest = max(earliest, start)
                else:
                    fused.append(writers[0])
            else:
                earliest = max(earliest, self._after_writers(place.buffer))
        earlier = self._writers[task.out.buffer]
        # Pieces of one array, in any order if they are apart. Many pieces are those of a concatenation.
        for writer in earlier if len(earlier) < 3 else ():
            if _overlap(writer.out, task.out):
                earliest = max(earliest, self._settle(writer) + 1)
        fused += [t for t in group if t not in self._waiting]
        waiting = sorted((t for t in group if t in self._waiting), key=self._order.__getitem__)
        for buffer in task.written:
            self._writers[buffer].append(task)
        for place in task.args:
            self._readers[place.buffer].append(task)

        if not looped:
            self._put([task], self._new(Step(kind, _core(task.out.shape))))
            return
        latest = max((self._step_of[t] for t in fused), default=-1)
        # Cheap work on what reaches memory anyway, such as a relu's mask, is better done where it is needed.
        later = task.op.name in _DEFERRED and all(t.out.buffer in self._in_memory for t in fused)
        if latest >= earliest and not later and self._join(latest, [*waiting, task], fused):
            return
        earliest = max(earliest, latest + 1)
        if (
            task.op.kind == "reduce"
            or task.out.size == 1
            or len(waiting) >= _MOST_FUSED
            or can_fail(task.op, task.params)
        ):
            self._place([*waiting, task], earliest)
        else:
            self._waiting[task] = waiting, earliest

    def store(self, task: Task) -> None:
        """Overwrite an array of the caller's: after its readers, and after anything that may fail."""
        target = task.out.core()
        not_before = self._last_failure + 1
        for reader in self._readers[target.buffer]:
            step = self._settle(reader)
            # A loop reads each entry before it writes it, so it may do both.
            in_step = reader is not self.steps[step].head and all(
                place == target for place in reader.operands() if place.buffer is target.buffer
            )
            not_before = max(not_before, step if in_step else step + 1)
        self.add(task, not_before)

    def finish(self) -> list[Step]:
        for task in reversed(list(self._waiting)):
            self._settle(task)
        for step in self.steps:
            members = set(step.tasks)
            for buffer in (buffer for task in members for buffer in task.written):
                outside = any(reader not in members for reader in self._readers[buffer])
                if outside or not buffer.temporary or step.kind in ("kernel", "numpy"):
                    step.kept.add(buffer)
        return self.steps

    def _after_writers(self, buffer: Buffer) -> int:
        """The first step that finds all that has been written to `buffer` so far."""
        count, step = self._complete.get(buffer, (0, 0))
        for writer in self._writers[buffer][count:]:
            count, step = count + 1, max(step, self._settle(writer) + 1)
        self._complete[buffer] = count, step
        return step

    def _settle(self, task: Task) -> int:
        """The step of `task`, which stops waiting now."""
        if task in self._waiting:
            before, earliest = self._waiting[task]
            placed = [t for t in before if t not in self._waiting]
            tasks = [*(t for t in before if t in self._waiting), task]
            latest = max((self._step_of[t] for t in placed), default=-1)
            if latest < earliest or not self._join(latest, tasks, placed):
                self._place(tasks, max(earliest, latest + 1))
        return self._step_of[task]

    def _place(self, tasks: list[Task], earliest: int) -> None:
        """In the last step if they fit there, as that saves a pass; else in a new one."""
        last = len(self.steps) - 1
        if last < earliest or self.steps[last].kind != "loop" or not self._join(last, tasks, []):
            self._put(tasks, self._new(Step("loop", _core(tasks[-1].shape))))

    def _join(self, index: int, tasks: list[Task], fused: list[Task]) -> bool:
        step, last = self.steps[index], tasks[-1]
        shape, axes = _core(last.shape), _reduced_axes(last)
        if (
            step.kind not in ("loop", "product")
            or len(step.body) + len(step.after) + len(tasks) > _MOST_FUSED
        ):
            return False
        if any(t in self._outer and self._step_of[t] == index for t in fused):
            # Results of a reduction along rows come one by one, which only suits cheap ops.
            cheap = not shape or all(t.op.name in _CHEAP for t in tasks)
            if axes is not None or shape != step.reduced_shape or not cheap:
                return False
            self._put(tasks, index, after=True)
            return True
        if shape != step.shape or (
            axes is not None and (step.kind == "product" or step.axes not in (None, axes))
        ):
            return False
        self._put(tasks, index)
        return True

    def _new(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _put(self, tasks: list[Task], index: int, after: bool = False) -> None:
        step = self.steps[index]
        for task in tasks:
            self._waiting.pop(task, None)
            self._step_of[task] = index
            if step.kind != "loop" and step.head is None:
                step.head = task
            else:
                (step.after if after else step.body).append(task)
            if task.op.kind == "reduce":
                step.axes = _reduced_axes(task)
            if after or task.op.kind == "reduce":
                self._outer.add(task)
            if can_fail(task.op, task.params):
                self._last_failure = max(self._last_failure, index)


def schedule(
    tasks: list[Task], stores: list[Task], fresh: set[int], kind_of: Callable[[Task], Kind]
) -> list[Step]:
    """`fresh` holds the positions of arrays that may be written at any time."""
    plan = Schedule({task: kind_of(task) for task in (*tasks, *stores)})
    for task in tasks:
        plan.add(task)
    for task in stores:
        (plan.add if task.out.buffer.position in fresh else plan.store)(task)
    return plan.finish()
