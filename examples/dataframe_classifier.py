"""From a DataFrame to a saved classifier and its learning curve, both written to build/.

Needs pandas and the `sklearn` and `plot` extras. The data are UCI's Wine, as scikit-learn ships them.
"""

from pathlib import Path

from sklearn.datasets import load_wine

import tinygrad_mlp as tm

wines = load_wine(as_frame=True).frame
cultivar = wines.pop("target").map({0: "first", 1: "second", 2: "third"})
training = wines.sample(frac=0.75, random_state=0).index
test = wines.index.difference(training)
# The model does not scale its inputs. Whoever loads it needs these means and deviations too.
scaling = wines.loc[training].agg(["mean", "std"])
X = (wines - scaling.loc["mean"]) / scaling.loc["std"]

model = tm.MLP([X.shape[1], 16, 3], activation="relu", seed=0)
history = tm.fit(
    model, X.loc[training], cultivar[training], epochs=300, validation=0.2, early_stopping=20, seed=0
)

folder = Path("build")
folder.mkdir(exist_ok=True)
tm.save(model, folder / "wine.safetensors")
scaling.to_csv(folder / "wine_scaling.csv")
history.plot(folder / "wine_curve.png")

predicted = tm.load(folder / "wine.safetensors").predict(X.loc[test])
print(history)
print(f"test accuracy of the saved model: {(predicted == cultivar[test]).mean():.1%} on {len(test)} wines")
print(f"The model, its scaling and its learning curve are in {folder}/")
