"""From a DataFrame's raw columns to a saved classifier, its learning curve and an ONNX file, in build/.

Needs pandas, onnxruntime and the `sklearn`, `plot` and `onnx` extras.
The data are UCI's Wine, as scikit-learn ships them.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_wine

import tinygrad_mlp as tm

wines = load_wine(as_frame=True).frame
cultivar = wines.pop("target").map({0: "first", 1: "second", 2: "third"})
training = wines.sample(frac=0.75, random_state=0).index
test = wines.index.difference(training)

model = tm.MLP([wines.shape[1], 16, 3], activation="relu", seed=0)
history = tm.fit(
    model, wines.loc[training], cultivar[training], epochs=300, validation=0.2, early_stopping=20, seed=0
)
print(history)

folder = Path("build")
folder.mkdir(exist_ok=True)
history.plot(folder / "wine_curve.png")
tm.save(model, folder / "wine.safetensors")
tm.export(model, folder / "wine.onnx")

# The saved model finds its columns by name, in any order.
predicted = tm.load(folder / "wine.safetensors").predict(wines.loc[test].sort_index(axis=1))
print(f"test accuracy of the saved model: {(predicted == cultivar[test]).mean():.1%} on {len(test)} wines")

# The ONNX file says which columns it takes, and what its outputs stand for.
session = onnxruntime.InferenceSession(folder / "wine.onnx")
metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
(probabilities,) = session.run(None, {"X": wines.loc[test, metadata["columns"]].to_numpy(np.float32)})
served = np.array(metadata["classes"])[probabilities.argmax(axis=1)]
print(f"ONNX Runtime agrees on {(served == predicted).sum()} of them")
print(f"The model, its learning curve and the ONNX file are in {folder}/")
