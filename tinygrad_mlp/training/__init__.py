"""`fit`, its history, model files and export."""

from tinygrad_mlp.training.exporting import export
from tinygrad_mlp.training.files import ModelFileError, load, load_state_dict, save
from tinygrad_mlp.training.fitting import DivergenceError, fit
from tinygrad_mlp.training.history import History

__all__ = ["DivergenceError", "History", "ModelFileError", "export", "fit", "load", "load_state_dict", "save"]
