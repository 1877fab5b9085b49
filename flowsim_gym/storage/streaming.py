"""Writes a safetensors file that is larger than memory, which that library cannot do."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flowsim_gym.files import writing_atomically

ENTRY_BYTES = 160  # of the header, which comes first and is written last; the format allows spaces after it
TYPES = {np.float16: "F16", np.bool_: "BOOL", np.uint32: "U32"}


@contextmanager
def streaming_arrays(path: Path, arrays: int) -> Iterator[Callable[..., None]]:
    """Yield a function `add(name, parts, dtype, row_shape)`, to be called for at most this many arrays."""
    header: dict[str, Any] = {}
    room = ENTRY_BYTES * arrays
    with writing_atomically(path) as file:
        file.seek(start := 8 + room)

        def add(name: str, parts: Iterable[np.ndarray], dtype: Any, row_shape: Sequence[int]) -> None:
            first, rows = file.tell() - start, 0
            for part in parts:
                file.write(np.ascontiguousarray(part, dtype).data)
                rows += len(part)
            offsets = [first, file.tell() - start]
            header[name] = {"dtype": TYPES[dtype], "shape": [rows, *map(int, row_shape)], "data_offsets": offsets}

        yield add
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
