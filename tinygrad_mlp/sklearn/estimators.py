"""The classifier and the regressor: how each reads targets and makes predictions."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import HasMethods, StrOptions
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.activations import Activation
from tinygrad_mlp.nn.inputs import Array, counts, finite, numeric
from tinygrad_mlp.nn.labels import encode
from tinygrad_mlp.sklearn.base import CONSTRAINTS, BaseMLP
from tinygrad_mlp.sklearn.links import link_of, probabilities_by, values_by


@dataclass(repr=False, eq=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, with its parameters, defaults and fitted attributes, and more:

    dropout: the probability of dropping each hidden unit in training.
    class_weight: "balanced", or a dict or Series from label to weight.
    activation: also any name in `tm.nn.ACTIVATIONS`, or a function of a Tensor.
    loss: also a function of `(scores, y)`, with `y` class numbers, or 0 and 1 for each logistic output.
    backend: as in `tm.fit`.

    `model_` is the trained `tm.MLP`, and `validation_loss_curve_` the loss on any validation rows.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> MLPClassifier(solver="lbfgs", random_state=0).fit(X, y).score(X, y)
    1.0
    """

    loss: Any = field(default="log_loss", kw_only=True)
    class_weight: Any = field(default=None, kw_only=True)

    _parameter_constraints: ClassVar[dict[str, Any]] = CONSTRAINTS | {
        "loss": [StrOptions({"log_loss"}), callable],
        "class_weight": [StrOptions({"balanced"}), HasMethods(["items"]), None],
    }

    @available_if(BaseMLP._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call must list all `classes`."""
        if not (self.__sklearn_is_fitted__() and hasattr(self, "classes_")):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self.classes_: Array = unique_labels(classes)
        elif classes is not None and not np.array_equal(self.classes_, unique_labels(classes)):
            raise ValueError(f"classes={classes!r} is not the same as on the first call, {self.classes_!r}.")
        return self._fit(X, y, sample_weight, partial=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """The label of each row, or for multi-label targets 0 or 1 for each label."""
        chosen = self._decide(self._outputs(X, scores_only=True))
        if self._is_multilabel:
            return sparse.csr_matrix(chosen) if self._sparse_y else chosen
        # scikit-learn's own estimator reads its labels here, so recipes that rebuild one set nothing else.
        classes = self.classes_ if hasattr(self, "classes_") else self._label_binarizer.classes_
        return np.asarray(classes).take(chosen.reshape(-1), mode="clip")

    def predict_proba(self, X: Any) -> Array:
        """A column of probabilities for each of `classes_`."""
        return self._outputs(X)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, finite even where that is 0."""
        scores = Tensor(self._outputs(X, scores_only=True))
        return ops.log(self._from_scores()(scores)).numpy()

    def _from_scores(self) -> Activation:
        return probabilities_by(self.out_activation_)

    def _decide(self, scores: Array) -> Array:
        if self.out_activation_ not in ("softmax", "logistic"):
            scores = link_of(self.out_activation_)(scores).numpy() - 0.5
        return (
            scores.argmax(axis=1)
            if scores.shape[1] > 1 and not self._is_multilabel
            else (scores > 0).astype(int)
        )

    def _learn_outputs(self, y: Any, classes: Any) -> tuple[int, str]:
        check_classification_targets(y)
        if y.ndim == 2:
            self.classes_ = np.arange(y.shape[1])
            return y.shape[1], "sigmoid"
        self.classes_ = unique_labels(y if classes is None else classes)
        return (len(self.classes_), "softmax") if len(self.classes_) > 2 else (1, "sigmoid")

    def _check_same_outputs(self, y: Array, partial: bool) -> None:
        if not partial and set(found := unique_labels(y)) != set(self.classes_):
            raise ValueError(
                f"warm_start needs the classes of the last fit, {self.classes_}, and y has {found}. "
                "Use partial_fit for rows of only some classes."
            )

    def _targets(self, y: Array, dtype: Any) -> Array:
        if y.shape[1:] != ((self.n_outputs_,) if self._is_multilabel else ()):
            raise ValueError(
                f"y has shape {y.shape}, which is not the kind of target that was fitted before."
            )
        if self._is_multilabel:
            values = finite(numeric(y, "y"), dtype, "y")
            if len(np.unique(values)) > 2 or (values != values.round()).any():
                raise ValueError("Multi-label targets are 0 and 1, or -1 and 1.")
            return (values > 0).astype(dtype)  # type: ignore[no-any-return]
        numbers: Array = encode(y, self.classes_)
        return numbers if self.n_outputs_ > 1 else numbers.astype(dtype)[:, None]

    def _weigh(self, y: Array, weights: Array | None, partial: bool) -> Array | None:
        if self.class_weight is None:
            return weights
        balanced = isinstance(self.class_weight, str)
        if balanced and partial:
            raise ValueError(
                "partial_fit never sees all rows, so pass class_weight as a dict, not 'balanced'."
            )
        if self._is_multilabel:
            if not balanced:
                raise ValueError("A class_weight dict needs one class for each row. Use sample_weight.")
            by_row: Array = compute_sample_weight("balanced", y)
        else:
            classes = np.unique(y) if balanced else self.classes_
            given = self.class_weight if balanced else dict(self.class_weight.items())
            by_class = compute_class_weight(given, classes=classes, y=y, sample_weight=weights)
            by_row = np.nan_to_num(by_class, posinf=0)[encode(y, classes)]
        return by_row if weights is None else by_row * weights

    def _validation_score(self, scores: Array, target: Array, weights: Array | None) -> float:
        right = self._decide(scores) == target
        return float(np.average(right.reshape(len(right), -1).all(axis=1), weights=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(repr=False, eq=False)
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, with the additions of `MLPClassifier` but `class_weight`.

    loss: "squared_error", "poisson", or a function of `(predictions, y)`, both of shape (rows, outputs).

    >>> X, y = [[0], [1], [2], [3]], [1, 3, 5, 7]
    >>> MLPRegressor(solver="lbfgs", random_state=0).fit(X, y).predict([[2]]).round(1)
    array([5.])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = CONSTRAINTS | {
        "loss": [StrOptions({"squared_error", "poisson"}), callable]
    }

    @available_if(BaseMLP._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> Array:
        """Values of shape (rows,) for one output and (rows, outputs) for several."""
        return self._outputs(X)

    def _from_scores(self) -> Activation:
        return values_by(self.out_activation_)

    def _learn_outputs(self, y: Any, classes: Any) -> tuple[int, str]:
        return y.size // len(y), "poisson" if self.loss == "poisson" else "linear"

    def _targets(self, y: Array, dtype: Any) -> Array:
        target: Array = finite(numeric(y, "y"), dtype, "y").reshape(len(y), -1)
        if target.shape[1] != self.n_outputs_:
            raise ValueError(
                f"y has {target.shape[1]} outputs, and the estimator was fitted with {self.n_outputs_}."
            )
        if self.loss == "poisson":
            counts(target, "y")
        return target

    def _validation_score(self, scores: Array, target: Array, weights: Array | None) -> float:
        predictions = link_of(self.out_activation_)(Tensor(scores)).numpy()
        if not np.isfinite(predictions).all():
            return math.nan
        return float(r2_score(target, predictions, sample_weight=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
