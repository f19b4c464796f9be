"""The many ways in which Python code reaches its state, and tells values apart."""

import collections
import dataclasses
import functools
import operator
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import tinygrad_mlp as tm

pytestmark = pytest.mark.filterwarnings("error::tinygrad_mlp.EagerWarning")
X = np.arange(3.0)
jit = functools.partial(tm.jit, backend="numpy")


@dataclasses.dataclass
class Config:
    scale: float = 1.0

    def __getitem__(self, key):
        return self.scale


def by_pattern(config):
    match config:
        case Config(scale=scale):
            return scale


def readers(config):
    getter, proxy, values = (
        operator.attrgetter("scale"),
        types.MappingProxyType(vars(config)),
        vars(config).values(),
    )
    chain, weak = collections.ChainMap(vars(config)), weakref.ref(config)
    return [
        lambda: by_pattern(config),
        lambda: getter(config),
        lambda: proxy["scale"],
        lambda: sum(values),
        lambda: chain["scale"],
        lambda: weak().scale,
        lambda: config[0],
    ]


@pytest.mark.parametrize("which", range(len(readers(Config()))))
def test_indirect_reads(which):
    config = Config()
    read = readers(config)[which]
    f = jit(lambda x: x * read())
    assert f(X)[1] == 1
    config.scale = 5.0
    assert f(X)[1] == 5


def test_imports_inside_the_function(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    (tmp_path / "lazy_package/settings.py").write_text("SCALE = 1.0")
    (tmp_path / "lazy_package/__init__.py").write_text(
        "def f(x):\n    from .settings import SCALE\n    return x * SCALE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    f = jit(__import__("lazy_package").f)
    assert f(X)[1] == 1
    sys.modules["lazy_package.settings"].SCALE = 5.0
    assert f(X)[1] == 5


def test_code_and_classes_changed_in_place():
    class Base:
        scale = 1.0

    class Child(Base):
        pass

    def inner(x):
        return x * Child.scale

    f = jit(lambda x: inner(x))
    assert f(X)[1] == 1
    Child.scale = 2.0
    assert f(X)[1] == 2
    inner.__code__ = (lambda x: -x * Child.scale).__code__
    assert f(X)[1] == -2


class Trainer:
    def __init__(self):
        self.model = tm.MLP([3, 4, 2], dropout=0.1, seed=0)
        self.optimizer = tm.optim.Adam(self.model.parameters())
        self.step, self.loss, self.eps, self.batches = 0, [], 0, iter(range(9))

    @functools.cached_property
    def labels(self):
        return np.array([0, 1, 0])

    @jit
    def train(self, X):
        self.model.train()
        self.optimizer.zero_grad()
        loss = self.model.loss(X, self.labels)
        loss.backward()
        self.optimizer.step()
        return loss, (self.model.layers[0].weight ** 2).sum()


def test_a_trainers_own_bookkeeping_does_not_retrace():
    trainer = Trainer()
    for _ in range(6):
        trainer.loss.append(trainer.train(np.eye(3))[0].item())
        trainer.step, trainer.eps = trainer.step + 1, trainer.eps + 1
    trainer.train.repeat(3, np.eye(3))
    assert Trainer.train.traces <= 2
    assert trainer.optimizer.state_dict()["0.steps"] == 9


def test_a_caught_error_does_not_freeze_its_branch():
    def invert(A):
        try:
            return np.linalg.inv(A)
        except np.linalg.LinAlgError:
            return np.linalg.inv(A + np.eye(2))

    for order in ([0.0, 2.0], [2.0, 0.0]):
        f = jit(invert)
        assert [f(np.eye(2) * d)[0, 0] for d in order] == [1 / (d or 1) for d in order]

    def peek(x):
        try:
            return x * float(x.max())
        except Exception:
            return x

    with pytest.raises(tm.TraceError, match="float"):
        jit(peek)(X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: x * {0.5: 2.0}.get(k, 1.0),
        lambda x, k: x * len(f"{k}"),
        lambda x, k: x * (k if np.isscalar(k) and isinstance(k, float) else 1),
        lambda x, k: x * (k if isinstance(x, np.ndarray) else 1),
    ],
)
def test_arguments_look_like_themselves(f):
    compiled = jit(f)
    for k in 0.5, 0.25:
        np.testing.assert_array_equal(compiled(X, k), f(X, k))


def test_only_the_float_that_is_tested_is_fixed():
    f = jit(lambda x, rate, decay: x * rate if decay > 0 else x)
    assert ([f(X, rate, 0.1)[1] for rate in (2.0, 3.0)], f.traces) == ([2, 3], 1)


def test_tensor_arguments_are_told_apart():
    a, b, c = tm.Tensor(X, name="a"), tm.Tensor(X, name="a"), tm.Tensor(X, name="c")
    by_key, by_id = {a: 2.0}, {id(a): 2.0}
    for scale in lambda p: by_key.get(p, 1.0), lambda p: by_id.get(id(p), 1.0), lambda p: 1 + (p.name == "c"):
        f = jit(lambda p, scale=scale: p * scale(p))
        assert [f(p).data[1] for p in (b, a, c)] == [scale(p) for p in (b, a, c)]


def test_identity_among_arguments_and_captured_arrays():
    large = np.ones((100, 100))

    def f(a, b, default=large):
        return (large @ a)[0] * ((a is b) + 2 * (a is large) + 4 * (default is large))

    compiled, other = jit(f), large.copy()
    for pair in (other, other + 0), (other, other), (large, other), (other, other + 0):
        np.testing.assert_array_equal(compiled(*pair), f(*pair))


def test_the_methods_of_arguments():
    config = Config()

    class Pair(collections.namedtuple("Pair", "x")):
        def scaled(self):
            return self.x * config.scale

    class Scaled(tm.Tensor):
        def sum(self):
            return config.scale

    f, g = jit(lambda pair: pair.scaled()), jit(lambda x: x.sum())
    for config.scale in 1.0, 2.0:
        assert f(Pair(X))[1] == g(Scaled(X)) == config.scale


def test_another_packages_function_is_followed_once_it_is_called():
    package = types.ModuleType("package")
    source = "K = 1.0\ndef g(x): return x * K\ndef plot(x): eval('x')"
    exec(compile(source, "site-packages/package.py", "exec"), vars(package))
    chosen = [package.g]
    f = jit(lambda x, show=False: package.plot(x) if show else package.g(x))
    g = jit(lambda x: x * (chosen[0] is package.g))
    for package.K in 1.0, 2.0:
        assert (f(X)[1], g(X)[1]) == (package.K, 1)


def test_a_jitted_function_inside_a_custom_op():
    config, inner = Config(), jit(lambda x: x * config[0])
    op = tm.custom_op(lambda x: inner(x), None)
    f = jit(lambda x: op(x) * config[0])
    for config.scale in 1.0, 2.0:
        assert f(X).data[1] == config.scale**2


def test_an_argument_that_is_also_captured():
    w = np.ones(3)

    def f(a):
        a += 1
        return a * w

    assert jit(f)(w).tolist() == [4, 4, 4]


def test_a_dataframe_keeps_its_own_meaning():
    frame = pd.DataFrame({"a": X, "b": X**2})
    pd.testing.assert_frame_equal(
        jit(lambda d: (d - d.mean()) / d.std())(frame), (frame - frame.mean()) / frame.std()
    )


def test_freezing_inside_a_step():
    a, b = (tm.Tensor([2.0], requires_grad=True) for _ in range(2))

    @jit
    def step():
        a.requires_grad = False
        (a * b).sum().backward()
        a.requires_grad, b.requires_grad = True, False

    step()
    assert (a.grad, b.grad.tolist(), a.requires_grad, b.requires_grad) == (None, [2], True, False)


def test_another_threads_work_is_neither_blamed_nor_undone():
    config, started, done, drawn = Config(), threading.Semaphore(0), threading.Semaphore(0), []

    def meanwhile():
        started.acquire()
        config.scale = 5.0
        drawn.append(np.random.rand())
        done.release()

    def wait_once(x):
        if not drawn:
            started.release()
            done.acquire()
        return x

    pause = tm.custom_op(wait_once, None)
    thread = threading.Thread(target=lambda: (meanwhile(), started.acquire()))
    thread.start()
    jit(lambda x: (x * config.scale, pause(x)))(X)
    started.release()
    thread.join()
    assert config.scale == 5
    assert np.random.rand() != drawn[0]


@jit
def doubled(x):
    return 2 * x


def test_a_sparse_matrix_times_an_argument():
    S = scipy.sparse.csr_array(np.eye(3))
    f = jit(lambda x: S @ x)
    for S.data[1] in 1.0, 2.0:
        result = f(X)
        assert (type(result), result[1]) == (np.ndarray, S.data[1])


def test_pickle():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(jit(np.negative)))(X)[1] == -1


def test_a_view_of_a_captured_tensor_as_an_argument():
    w = tm.Tensor(np.ones(3))

    @jit
    def f(part):
        w.data *= 2
        return part + 0

    assert f(tm.Tensor(np.ones(3))[:2]).data.tolist() == [1, 1]
    assert f(w[:2]).data.tolist() == [4, 4]


def test_equal_functions_of_two_modules():
    modules = [types.ModuleType(name) for name in ("first", "second")]
    for module in modules:
        exec("S = 1.0\ndef g(x): return x * S", vars(module))
    f = jit(lambda x: modules[0].g(x) + modules[1].g(x))
    assert f(X)[1] == 2
    modules[1].S = 9.0
    assert f(X)[1] == 10


def test_attributes_that_a_module_or_function_did_not_have():
    settings = types.ModuleType("settings")
    f = jit(lambda x: x * getattr(settings, "scale", 1.0))
    assert f(X)[1] == 1
    settings.scale = 4.0
    assert f(X)[1] == 4

    def counted(x):
        counted.calls = getattr(counted, "calls", 0) + 1

    with pytest.raises(tm.TraceError, match=r"counted\.calls"):
        jit(counted)(X)


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_an_object_that_a_cache_hands_out(filled, size):
    get = functools.lru_cache(size)(lambda: Config())
    if filled:
        get()
    f = jit(lambda x: x * get().scale)
    assert f(X)[1] == 1
    get().scale = 5.0
    assert f(X)[1] == 5


def test_generators_made_from_captured_seeds():
    rng, bits, seeds = np.random.default_rng(0), np.random.PCG64(0), np.random.SeedSequence(0)
    for draw in (
        lambda: rng.spawn(1)[0].normal(),
        lambda: np.random.Generator(bits).normal(),
        lambda: np.random.default_rng(seeds.spawn(1)[0]).normal(),
    ):
        with pytest.raises(tm.TraceError, match="random state"):
            jit(draw)()


def test_a_log_on_the_model_and_equal_arguments_do_not_retrace():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        scale: float

    model = tm.MLP([3, 2], seed=0)
    model.losses = []

    @jit
    def step(loss, settings):
        model.zero_grad()
        value = loss(np.eye(3), [0, 1, 0]) * settings.scale
        value.backward()
        return value

    for scale in 1.0, 1.0, 1.0, 2.0:
        model.losses.append(step(model.loss, Settings(scale)).item())
    assert (step.traces, model.losses[3]) == (2, pytest.approx(2 * model.losses[0]))
