"""What the classifier and the regressor share."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from tinygrad_mlp import nn
from tinygrad_mlp.nn.activations import Activation, resolve
from tinygrad_mlp.nn.inference import infer
from tinygrad_mlp.nn.inputs import Array, finite, is_sparse, text_labels, weights_of
from tinygrad_mlp.sklearn.objective import LOSSES, Penalised, squared_error
from tinygrad_mlp.sklearn.solvers import Stochastic, lbfgs

# Values that are not finite are left to our own check, which names the row and column.
_FEATURES = {"accept_sparse": "csr", "ensure_all_finite": False}
_OUT_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "logistic", "linear": "identity", "poisson": "exp"}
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

    @abstractmethod
    def _learn_outputs(self, y: Any, classes: Any) -> tuple[int, str]:
        """The number of outputs and the head that these targets need."""

    @abstractmethod
    def _targets(self, y: Array, dtype: Any) -> Array:
        """`y` as class numbers, or as floats with a column for each output."""

    @abstractmethod
    def _validation_score(self, scores: Array, target: Array, weights: Array | None) -> float: ...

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
            self._adopt_weights()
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
        if self.solver == "lbfgs":
            lbfgs(self, X, target, weights)
        else:
            self._run: Stochastic | None = self._run or Stochastic(self, self._random_state)
            self._run.run(self, X, target, weights, validation, partial)
        self.model_.classes = text_labels(getattr(self, "classes_", []))
        self._show_weights()
        return self

    def _checked(self, X: Any, y: Any, reset: bool) -> tuple[Any, Array]:
        values = np.asarray(y)  # a missing target is named here, as scikit-learn's message gives no row
        if values.dtype.kind == "f":
            finite(values, values.dtype, "y")
        text_labels(values)
        X, y = validate_data(self, X, y, multi_output=True, reset=reset, **_FEATURES)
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
        model.activation = resolve("sigmoid" if self.activation == "logistic" else self.activation)
        if self.dropout != (0 if model.dropout is None else model.dropout.p):
            model.dropout = nn.Dropout(self.dropout, seed=self.t_) if self.dropout else None

    def _objective(self) -> Penalised:
        loss = self.loss if callable(self.loss) else LOSSES[self.loss]
        reports_mean = loss is squared_error and self.solver != "lbfgs"
        return Penalised(self.model_, loss, float(self.alpha), 1 / self.n_outputs_ if reports_mean else 1)

    def _show_weights(self) -> None:
        """`coefs_` and `intercepts_` are views of the model's weights, so that writes to them count."""
        self.coefs_ = [layer.weight.data.T for layer in self.model_.layers]
        self.intercepts_ = [layer.bias.data.view() for layer in self.model_.layers]  # type: ignore[union-attr]

    def _adopt_weights(self) -> None:
        """Take over any array that the user has put into `coefs_` or `intercepts_`."""
        for layer, coef, intercept in zip(self.model_.layers, self.coefs_, self.intercepts_, strict=True):
            for x, shown in ((layer.weight, coef), (layer.bias, intercept)):
                own = x.data  # type: ignore[union-attr]
                if getattr(shown, "base", None) is not own:
                    if np.shape(shown) != own.T.shape:
                        raise ValueError(
                            f"Weights of shape {np.shape(shown)} replaced some of {own.T.shape}."
                        )
                    own.T[...] = shown

    def _outputs(self, X: Any, head: Activation) -> Array:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        # scikit-learn's checks take longer than a small prediction, and have nothing to say about these.
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,)
        if not (plain and len(X)) or hasattr(self, "feature_names_in_"):
            X = validate_data(self, X, reset=False, **_FEATURES)
        self._adopt_weights()
        return infer(self.model_, X, self.model_.dtype, head)

    def _is_stochastic(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError(
                "partial_fit needs a stochastic solver, 'adam' or 'sgd', and lbfgs is not one."
            )
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():  # a pickle turns views into copies
            self._adopt_weights()
            self._show_weights()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
