"""Reads Fashion-MNIST, by Zalando Research, from its original .gz files."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts them


def read_fashion(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The float32 pixels / 255 and the labels of the part "train" or "t10k"."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    pixels = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return pixels / np.float32(255), read(f"{part}-labels-idx1-ubyte.gz", 8)
