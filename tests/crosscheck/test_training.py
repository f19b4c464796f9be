"""Layers, losses, optimisers and model files against PyTorch."""

import numpy as np
import pytest

import tinygrad_mlp as tm

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(22, 5)), RNG.integers(3, size=22)


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize(
    ("name", "settings", "clip"),
    [
        ("SGD", {}, None),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.01}, None),
        ("SGD", {"momentum": 0.9, "nesterov": True}, 0.3),
        ("Adam", {"betas": (0.8, 0.99), "eps": 1e-4, "weight_decay": 0.01}, None),
        ("AdamW", {}, 0.3),
    ],
)
def test_fit_follows_pytorchs_trajectory(name, settings, clip, backend):
    ours = tm.nn.Sequential(
        tm.nn.Linear(5, 7, dtype="float64", seed=0),
        tm.nn.LayerNorm(7, dtype="float64"),
        "gelu",
        tm.nn.Linear(7, 3, dtype="float64", seed=1),
    )
    theirs = torch.nn.Sequential(
        torch.nn.Linear(5, 7), torch.nn.LayerNorm(7), torch.nn.GELU(), torch.nn.Linear(7, 3)
    ).double()
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    optimizer = getattr(torch.optim, name)(theirs.parameters(), lr=0.05, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for _ in range(6):
        for x, y in zip(torch.tensor(X).split(8), torch.tensor(LABELS).split(8), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(theirs(x), y).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip)
            optimizer.step()
        schedule.step()
    optimizer = getattr(tm.optim, name)(ours.parameters(), lr=0.05, clip_norm=clip, **settings)
    tm.fit(
        ours, X, LABELS, 6, 8, optimizer, "cross_entropy", False, schedule=tm.optim.cosine(6), backend=backend
    )
    for key, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], value, atol=1e-9)


WEIGHT, SOFT = np.array([0.5, 1.0, 3.0]), RNG.dirichlet(np.ones(3), 22)


@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (
            lambda z, y: tm.nn.cross_entropy(z, y, class_weight=WEIGHT, label_smoothing=0.1),
            lambda z, y: F.cross_entropy(z, y, torch.tensor(WEIGHT), label_smoothing=0.1),
            LABELS,
        ),
        (tm.nn.cross_entropy, F.cross_entropy, SOFT),
        (tm.nn.binary_cross_entropy, F.binary_cross_entropy_with_logits, SOFT),
        (tm.nn.mse, F.mse_loss, SOFT),
        (lambda z, y: tm.nn.huber(z, y, delta=0.7), lambda z, y: F.huber_loss(z, y, delta=0.7), SOFT),
    ],
)
def test_losses(ours, theirs, y):
    z = torch.tensor(X[:, :3], requires_grad=True)
    expected = theirs(z, torch.tensor(y))
    expected.backward()
    value, grad = tm.value_and_grad(ours)(X[:, :3], y)
    assert value == pytest.approx(expected.item(), rel=1e-12)
    np.testing.assert_allclose(grad, z.grad, atol=1e-14)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_saved_mlp_loads_into_the_matching_sequential(dropout, standardize, tmp_path):
    from safetensors.torch import load_file

    model = tm.MLP([5, 7, 3], "relu", dropout=dropout, seed=0)
    tm.fit(model, X * 3 + 1, LABELS, epochs=1, standardize=standardize, backend="eager")
    tm.save(model, tmp_path / "model.safetensors")
    between = [torch.nn.ReLU(), torch.nn.Dropout(dropout)] if dropout else [torch.nn.ReLU()]
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 7), *between, torch.nn.Linear(7, 3)).eval()
    theirs.load_state_dict(load_file(tmp_path / "model.safetensors"))
    np.testing.assert_allclose(theirs(torch.tensor(X).float()).detach(), model(X).numpy(), atol=1e-5)


def test_embeddings_batch_normalisation_and_groups_follow_pytorch():
    ours = tm.nn.Sequential(tm.nn.Embedding(3, 5, dtype="float64"), tm.nn.BatchNorm(5, dtype="float64"))
    theirs = torch.nn.Sequential(torch.nn.Embedding(3, 5), torch.nn.BatchNorm1d(5)).double()
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})

    def optimizer_of(optim, net):
        groups = [
            {"params": net[0].parameters(), "lr": 0.2, "weight_decay": 0},
            {"params": net[1].parameters()},
        ]
        return optim.AdamW(groups, lr=0.05, weight_decay=0.1)

    optimizer = optimizer_of(torch.optim, theirs)
    for _ in range(4):
        optimizer.zero_grad()
        F.mse_loss(theirs(torch.tensor(LABELS)), torch.tensor(X)).backward()
        optimizer.step()
    tm.fit(ours, LABELS[:, None], X[:, None], 4, None, optimizer_of(tm.optim, ours), "mse")
    for key, value in ours.state_dict().items():
        np.testing.assert_allclose(value, theirs.state_dict()[key], atol=1e-9)
