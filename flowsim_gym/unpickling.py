"""Reads pickles of lists, dicts and NumPy arrays without running any code that they name. Workers import this too."""

from __future__ import annotations

import codecs
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np


class ForeignCodeError(Exception):
    """Its message is the name of the code."""


class ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        array = np.zeros(1)
        allowed: dict[str, Any] = {
            "numpy.dtype": np.dtype,
            "numpy.ndarray": None,  # only ever an argument of `_reconstruct`; calling it could forge pointers
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.core.multiarray.scalar": array[0].__reduce__()[0],
            "numpy.core.numeric._frombuffer": array.__reduce_ex__(5)[0],
            "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],
            "collections.OrderedDict": OrderedDict,
        }
        if (key := f"{module}.{name}".replace("numpy._core.", "numpy.core.")) not in allowed:
            raise ForeignCodeError(f"{module}.{name}"[:200])
        return allowed[key]
