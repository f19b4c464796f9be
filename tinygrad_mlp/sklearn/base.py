"""What the classifier and the regressor share."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from tinygrad_mlp import nn
from tinygrad_mlp.autograd.core.runner import Runner
from tinygrad_mlp.nn.activations import Activation, identity, resolve
from tinygrad_mlp.nn.columns import Names, names_of
from tinygrad_mlp.nn.inference import infer
from tinygrad_mlp.nn.inputs import Array, finite, is_sparse, numeric, weights_of
from tinygrad_mlp.nn.labels import text_labels
from tinygrad_mlp.sklearn.lbfgs import lbfgs
from tinygrad_mlp.sklearn.objective import LOSSES, Penalised, squared_error
from tinygrad_mlp.sklearn.saving import described
from tinygrad_mlp.sklearn.solvers import Stochastic

# Values that are not finite are left to our own check, which names the row and column.
_FEATURES = {"accept_sparse": "csr", "ensure_all_finite": False}
_OUT_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "logistic", "linear": "identity", "poisson": "exp"}
_HEADS = {name: head for head, name in _OUT_ACTIVATIONS.items()}
CONSTRAINTS = neural_network.MLPClassifier._parameter_constraints | {
    "activation": [StrOptions({"logistic", *nn.ACTIVATIONS}), callable],
    "dropout": [Interval(Real, 0, 1, closed="left")],
    "backend": [StrOptions({"native", "numpy", "eager"}), None],
}


@dataclass(repr=False, eq=False)
class BaseMLP(BaseEstimator, ABC):  # type: ignore[misc]
    loss: Any = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000
    dropout: float = 0.0
    backend: str | None = None

    _parameter_constraints: ClassVar[dict[str, Any]]
    # What an estimator starts with that was put together from `coefs_` and its companions.
    _run = _random_state = cast(Any, None)
    _sparse_y = False

    @abstractmethod
    def _learn_outputs(self, y: Any, classes: Any) -> tuple[int, str]:
        """The number of outputs and the head that these targets need."""

    @abstractmethod
    def _targets(self, y: Array, dtype: Any) -> Array:
        """`y` as class numbers, or as floats with a column for each output."""

    @abstractmethod
    def _validation_score(self, scores: Array, target: Array, weights: Array | None) -> float: ...

    @abstractmethod
    def _from_scores(self) -> Activation:
        """What turns scores into `predict_proba`, or a regressor's `predict`, in ops."""

    def _check_same_outputs(self, y: Array, partial: bool) -> None:
        """Refuse targets with which a fitted estimator cannot carry on."""

    def _weigh(self, y: Array, weights: Array | None, partial: bool) -> Array | None:
        return weights

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Train on `X` and `y`. `X_val` and `y_val` serve `validation_loss_curve_` and early stopping."""
        if (X_val is None) != (y_val is None):
            raise ValueError("Pass both X_val and y_val, or neither.")
        if X_val is not None and self.solver == "lbfgs":
            raise ValueError("lbfgs has no epochs to validate after. Use solver='adam', or leave out X_val.")
        return self._fit(X, y, sample_weight, validation=None if X_val is None else (X_val, y_val))

    def _fit(
        self, X: Any, y: Any, weights: Any, partial: bool = False, classes: Any = None, validation: Any = None
    ) -> Self:
        self._validate_params()
        fresh = not (self.__sklearn_is_fitted__() and (partial or self.warm_start))
        if fresh:  # a fit that is refused must not leave an older one half replaced
            self.__dict__.pop("coefs_", None)
        X, y = self._checked(X, y, reset=fresh)
        if fresh:
            self._start(X, *self._learn_outputs(y, classes))
        else:
            self._check_same_outputs(y, partial)
            self._adopt_weights()
            for x in self.model_.parameters():  # the user may have kept `coefs_`, so training gets new arrays
                Runner().write(x, x.numpy())
        self._configure()
        dtype = self.model_.dtype
        target = self._targets(y, dtype)
        if weights is not None:
            weights = weights_of(
                np.full(len(y), weights) if np.isscalar(weights) else weights, len(y), dtype, "sample_weight"
            )
        weights = self._weigh(y, weights, partial)
        if validation is not None:
            X_val, y_val = self._checked(validation[0], validation[1], reset=False)
            validation = X_val, self._targets(y_val, dtype), self._weigh(y_val, None, partial)
        self.model_.classes = None  # the solvers pass positions
        try:
            if self.solver == "lbfgs":
                lbfgs(self, X, target, weights)
            else:
                self._run = self._run or Stochastic(
                    self, self._random_state or check_random_state(self.random_state)
                )
                self._run.run(self, X, target, weights, validation, partial)
        finally:
            self._tell_model()
        self._show_weights()
        return self

    def _tell_model(self) -> None:
        """Give `model_` the names and labels with which it predicts by itself as the estimator does."""
        names, classes = getattr(self, "feature_names_in_", None), getattr(self, "classes_", None)
        self.model_.columns = None if names is None else Names(names.tolist())
        if classes is not None and len(classes) == max(2, self.model_.sizes[-1]) and not self._is_multilabel:
            self.model_.classes = np.array(np.asarray(classes).tolist())  # strings may come as objects

    @property
    def _is_multilabel(self) -> bool:
        return self.model_.head == "sigmoid" and self.model_.layers[-1].weight.shape[0] > 1

    def _checked(self, X: Any, y: Any, reset: bool) -> tuple[Any, Array]:
        values = np.asarray(y)  # a missing target is named here, as scikit-learn's message gives no row
        if values.dtype.kind == "f":
            finite(values, values.dtype, "y")
        text_labels(values)
        _name_bad_cell(X)
        X, y = validate_data(self, X, y, multi_output=True, reset=reset, **_FEATURES)
        if reset:
            self._sparse_y = is_sparse(y)
        y = y.toarray() if is_sparse(y) else y
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=not self.__sklearn_tags__().target_tags.multi_output)
        return X, y

    def _start(self, X: Any, outputs: int, head: str) -> None:
        """Make the model, with the very weights that scikit-learn would draw from this `random_state`."""
        hidden = (
            list(self.hidden_layer_sizes)
            if np.iterable(self.hidden_layer_sizes)
            else [self.hidden_layer_sizes]
        )
        if not all(size > 0 for size in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        dtype = np.float32 if X.dtype == np.float32 else np.float64
        self.model_ = nn.MLP([X.shape[1], *hidden, outputs], head=head, dtype=dtype)
        self._random_state = check_random_state(self.random_state)
        for layer in self.model_.layers:
            n_out, n_in = layer.weight.shape
            bound = np.sqrt((2 if self.activation == "logistic" else 6) / (n_in + n_out))
            drawn = self._random_state.uniform(-bound, bound, (n_in + 1, n_out))
            layer.weight.data, layer.bias.data = drawn[:-1].T, drawn[-1]  # type: ignore[union-attr]
        self.n_layers_, self.n_outputs_, self.n_iter_, self.t_ = len(hidden) + 2, outputs, 0, 0
        self.out_activation_ = _OUT_ACTIVATIONS[head]
        self._run = None

    def _configure(self) -> None:
        """Pass on the parameters that may change between warm starts."""
        model = self.model_
        model.activation = self._activation()
        if self.dropout != (0 if model.dropout is None else model.dropout.p):
            model.dropout = nn.Dropout(self.dropout, seed=self.t_) if self.dropout else None

    def _activation(self) -> Activation:
        return resolve("sigmoid" if self.activation == "logistic" else self.activation)

    def _objective(self, model: nn.MLP, parts: int = 1) -> Penalised:
        loss = self.loss if callable(self.loss) else LOSSES[self.loss]
        reports_mean = loss is squared_error and self.solver != "lbfgs"
        return Penalised(model, loss, float(self.alpha) / parts, 1 / self.n_outputs_ if reports_mean else 1)

    def _show_weights(self) -> None:
        """`coefs_` and `intercepts_` are views of the model's weights, so that writes to them count."""
        self.coefs_ = [layer.weight.data.T for layer in self.model_.layers]
        self.intercepts_ = [layer.bias.data.view() for layer in self.model_.layers]  # type: ignore[union-attr]

    def _shows_own_weights(self) -> bool:
        try:
            for layer, coef, intercept in zip(self.model_.layers, self.coefs_, self.intercepts_, strict=True):
                if coef.base is not layer.weight._value or intercept.base is not layer.bias._value:  # type: ignore[union-attr]
                    return False
        except (AttributeError, ValueError):  # no model yet, lists for arrays, or another number of layers
            return False
        return True

    def _adopt_weights(self) -> None:
        """Take over the arrays that the user has put into `coefs_` and `intercepts_`."""
        if self._shows_own_weights():
            return
        shown = [x for pair in zip(self.coefs_, self.intercepts_, strict=True) for x in pair]
        layers: Any = self.model_.layers if hasattr(self, "model_") else ()
        own = [x.data for layer in layers for x in (layer.weight, layer.bias)]
        if [np.shape(x) for x in shown] == [x.T.shape for x in own]:
            for theirs, ours in zip(shown, own, strict=True):
                ours.T[...] = theirs
            return
        single = all(np.asarray(x).dtype == np.float32 for x in shown)
        self.model_, self._run = self._model_of_coefs(np.float32 if single else np.float64), None
        self.n_outputs_, self.t_ = self.model_.sizes[-1], getattr(self, "t_", 0)
        self._tell_model()

    def _model_of_coefs(self, dtype: Any) -> nn.MLP:
        shapes = [np.shape(x) for x in (*self.coefs_, *self.intercepts_)]
        sizes = [*shapes[0][:1], *(np.size(x) for x in self.intercepts_)]
        if shapes != [*itertools.pairwise(sizes), *((n,) for n in sizes[1:])]:
            raise ValueError(f"coefs_ and intercepts_ have shapes {shapes}, which do not make a network.")
        model = nn.MLP(sizes, self._activation(), _HEADS.get(self.out_activation_, "linear"), dtype=dtype)
        for layer, coef, intercept in zip(model.layers, self.coefs_, self.intercepts_, strict=True):
            layer.weight.data, layer.bias.data = np.transpose(coef), intercept  # type: ignore[union-attr]
        return model.eval()

    def _fitted_model(self) -> nn.MLP:
        """`model_`, as the fitted attributes now have it."""
        if not self._shows_own_weights():
            check_is_fitted(self)
            self._adopt_weights()
        self.model_.activation = self._activation()
        return self.model_

    def _outputs(self, X: Any, scores_only: bool = False) -> Array:
        model = self._fitted_model()
        weight = model.layers[0].weight._value
        # scikit-learn's checks take longer than a small prediction, and have nothing to say about these.
        plain = type(X) is np.ndarray and X.ndim == 2 and X.shape[1] == weight.shape[1] and X.size
        if not (plain and X.dtype.kind == "f") or hasattr(self, "feature_names_in_"):
            _name_bad_cell(X)
            X = validate_data(self, X, reset=False, **_FEATURES)
        if X.dtype is not weight.dtype and np.result_type(X.dtype, weight) == np.float64 != weight.dtype:
            model = self._model_of_coefs(np.float64)  # as NumPy's products would promote the weights
        return infer(model, X, identity if scores_only else self._from_scores())

    def _saved(self) -> tuple[Any, ...]:
        """What `tm.save` writes."""
        return described(self)

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError(
                "partial_fit needs a stochastic solver, 'adam' or 'sgd', and lbfgs is not one."
            )
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__() and hasattr(self, "model_"):  # a pickle turns views into copies
            self._adopt_weights()
            self._show_weights()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _name_bad_cell(X: Any) -> None:
    """A DataFrame's column names are gone by the time that the model looks at its values."""
    if columns := names_of(X):
        values = numeric(X, "X")
        finite(values, values.dtype, "X", columns=columns)
