"""`MLPClassifier` and `MLPRegressor`, with scikit-learn's parameters and meanings, trained by `fit`."""

from tinygrad_mlp.autograd.errors import require

require("sklearn", "sklearn")

from tinygrad_mlp.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
