"""Runs generated source, and compares it with the tape."""

import ast

import numpy as np

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import tree


def compiled(derivation):
    """The derivation's `backward`, from source that is shown to need only NumPy until it runs."""
    source = derivation.numpy()
    imports = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [ast.unparse(n) for n in imports] == ["import numpy as np"]
    namespace = {}
    exec(source, namespace)
    return namespace["backward"]


def on_the_tape(f, args):
    def loss(*xs):
        result = f(*xs)
        return result[0] if isinstance(result, tuple) else result

    floats = [i for i, x in enumerate(args) if np.asarray(tree.flatten(x)[0][0]).dtype.kind == "f"]
    with tm.no_grad():  # or a captured parameter would make the gradients Tensors
        return tm.grad(loss, argnums=tuple(floats))(*args)


def assert_matches_tape(f, derived_at, *others):
    derivation = tm.derive(f, *derived_at)
    backward = compiled(derivation)
    for args in (derived_at, *others):
        with np.errstate(all="ignore"):
            found, expected = backward(*args), on_the_tape(f, args)
        assert tree.flatten(found)[1] == tree.flatten(tuple(expected))[1]
        for got, want in zip(tree.flatten(found)[0], tree.flatten(expected)[0], strict=True):
            assert got.shape == want.shape and got.dtype == np.float64, derivation
            scale = np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11 * scale, err_msg=repr(derivation))
    return derivation


def statements(derivation):
    return [line.split("  #")[0].rstrip() for line in repr(derivation).splitlines()]


def network_2(W1, b1, W2, b2, X, Y):
    Z1 = W1 @ X + b1
    A1 = 1 / (1 + np.exp(-Z1))
    Z2 = W2 @ A1 + b2
    A2 = 1 / (1 + np.exp(-Z2))
    P = np.exp(A2) / np.exp(A2).sum(axis=0)
    return -np.log((Y * P).sum(axis=0)).mean(), {"Z1": Z1, "A1": A1, "Z2": Z2, "A2": A2, "P": P}


def network_2_arguments(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in [(4, 5), (4, 1), (3, 4), (3, 1), (5, 8)]]
    return [*arrays, np.eye(3)[rng.integers(3, size=8)].T]


HOSTILE_NAMES = [
    'a"b', "it's", "back\\slash\\N\\", "<script>alert(1)</script>", "a&b;&lt;", "]]>", "x\ny = 1/0",
    r"\input{/etc/passwd}", "100%", "$^_#~{", "lambda", "np", "sigmoid", "given", "2x", "", "θ", "权重",
    "\x00\x1b", "ﬁ", "fi", "dx", "t1", "loss", "\ud800", "a b", "a_b", "__debug__", "dΩ1",
]  # fmt: skip


def hostile(x):
    named = {}
    for name in HOSTILE_NAMES:
        x = named[name] = tm.sigmoid(x) * 3
    return x.sum(), named
