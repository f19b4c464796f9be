"""The names by which generated NumPy code knows each place."""

from typing import Any

import numpy as np

from tinygrad_mlp.compiler.planning.memory import aligned
from tinygrad_mlp.compiler.planning.places import Buffer, Place, whole
from tinygrad_mlp.compiler.source import Source


class Views:
    """Views of planned memory are made once; those of a call's arrays go in `prelude`."""

    def __init__(self, source: Source, shapes: list[tuple[int, ...]]) -> None:
        self.prelude: list[str] = []
        self._source = source
        self._shapes = shapes
        self._names: dict[Place, str] = {}
        self._spares: dict[Any, Buffer] = {}

    def array(self, place: Place) -> str:
        place = place._replace(buffer=place.buffer.home)
        if place not in self._names:
            memory = place.buffer.array
            self._names[place] = (
                self._view(place) if memory is None else self._source.name(place.over(memory))
            )
        return self._names[place]

    def bits(self, place: Place, dtype: np.dtype[Any]) -> str:
        """The same memory as another dtype of its size."""
        if (memory := place.buffer.home.array) is not None:
            return self._source.name(place.over(memory.view(dtype)))
        return f"{self.array(place)}.view({self._source.name(dtype)})"

    def _view(self, place: Place) -> str:
        assert place.buffer.position is not None
        given, full = f"x{place.buffer.position}", whole(place.buffer, self._shapes[place.buffer.position])
        if place.shape == full.shape and place.core() == full.core():
            return given
        if place == full.T:
            view = f"{given}.T"
        elif place == full.flat():
            view = f"{given}.ravel()"
        elif place.size == full.size and place.core() == whole(place.buffer, place.shape).core():
            view = f"{given}.reshape({place.shape})"
        elif place.strides == (1,):
            flat = self.array(full.flat())
            view = f"{flat}[{place.offset}:{place.offset + place.size}]"
        else:
            view = f"{self._source.name(place.over)}({given})"
        self.prelude.append(f"v{len(self.prelude)} = {view}")
        return f"v{len(self.prelude) - 1}"

    def _spare(self, like: Place, dtype: np.dtype[Any], slot: int | str) -> Place:
        """Room laid out as `like`, shared by every line that asks for the same `slot`."""
        key = like.size, dtype, slot
        if key not in self._spares:
            self._spares[key] = Buffer(like.size, dtype, array=aligned((like.size,), dtype))
        return like._replace(buffer=self._spares[key], offset=0)
