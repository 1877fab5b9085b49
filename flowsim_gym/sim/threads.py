"""Divides work among CPU threads."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

# Between operations, torch's OpenMP threads spin on their cores, so threads of our own would gain nothing beside the
# networks. Where torch's runtime has the entry point that compilers use for `omp parallel`, we borrow its threads.
_OMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# A forked child, as in Gymnasium's AsyncVectorEnv, would wait for ever for OpenMP threads that only its parent has.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def run_parts(work: Callable[[int], None], parts: int) -> None:
    """Call `work`, which should release the GIL, for each part, on as many threads."""
    if parts == 1:
        return work(0)
    if _OMP_PARALLEL is None:
        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(work, range(parts)))
        return None
    waiting, errors = iter(range(parts)), []

    def take_parts(_: object) -> None:
        try:
            for part in waiting:
                work(part)
        except BaseException as error:  # ctypes would swallow it, Ctrl-C included
            errors.append(error)

    # All the threads, as torch asks for it, because changing their number makes OpenMP start threads anew.
    _OMP_PARALLEL(_CALLBACK(take_parts), None, torch.get_num_threads(), 0)
    take_parts(None)
    if errors:
        raise errors[0]
    return None
