import os
import sys
import time
from collections import namedtuple
from importlib import import_module
from itertools import count as counting

import numba
import pytest
import torch
from filelock import FileLock, Timeout
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from support.paths import CPU

from flowsim_gym import digests
from flowsim_gym.errors import InputError
from flowsim_gym.sim import kernels
from flowsim_gym.sim.kernels import launch, scalar


@scalar
def count(item, numbers):
    numbers[item] = item


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("FLOWSIM_CACHE", str(tmp_path))
    monkeypatch.setattr(kernels, "cpu_loop", kernels.cpu_loop.__wrapped__)
    return tmp_path


def test_a_kernel_is_compiled_into_the_cache_folder_under_a_lock(cache, monkeypatch, capsys):
    compile_ = Dispatcher.compile

    def watched(dispatcher, signature):
        with pytest.raises(Timeout):
            FileLock(next(cache.rglob("*.lock"))).acquire(timeout=0)
        return compile_(dispatcher, signature)

    monkeypatch.setattr(Dispatcher, "compile", watched)
    launch(count, 3, CPU, numbers := torch.zeros(3))
    assert numbers.tolist() == [0, 1, 2] and any(cache.rglob("*.kernel")) and not numba.config.CACHE_DIR
    assert "Compiling count" in capsys.readouterr().err


def test_ctrl_c_inside_llvm_stops_the_program(cache, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cpu_target.target_context.codegen()._engine._ee, "_object_cache_notify", interrupted)
    with pytest.raises(KeyboardInterrupt):
        launch(count, 3, CPU, torch.zeros(3))


def test_a_cache_that_cannot_be_written_names_the_cure(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("FLOWSIM_CACHE", str(cache / "file/cache"))
    with pytest.raises(InputError, match="Set FLOWSIM_CACHE"):
        launch(count, 3, CPU, torch.zeros(3))


KERNEL = '''
import elsewhere
from flowsim_gym.sim.kernels import scalar

@scalar
def fill(item, numbers):
    """Write one number."""
    numbers[item] = elsewhere.scaled(item) + elsewhere.OFFSETS.first
'''
ELSEWHERE = """
from typing import NamedTuple
from flowsim_gym.sim.kernels import scalar

class Offsets(NamedTuple):
    first: int; second: int

FACTOR, UNUSED = 2, 0
OFFSETS = Offsets(10, 20)

def unrelated():
    return 1

@scalar
def scaled(item):
    return FACTOR * item
"""


@pytest.fixture
def run_checkout(cache, tmp_path_factory, monkeypatch):
    """Imports a kernel and its helper anew, from a new folder. Returns its result, and whether it was compiled."""
    numbers = counting()

    def run(old="", new=""):
        folder = tmp_path_factory.mktemp(f"checkout-{next(numbers)}")
        for name, source in {"kernel": KERNEL, "elsewhere": ELSEWHERE}.items():
            (folder / f"{name}.py").write_text(source.replace(old, new))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(digests, "_sources", dict(digests._sources))
            loop, result = kernels.cpu_loop(import_module("kernel").fill), torch.zeros(2)
            loop(0, 2, 1, (result.numpy(),))
            del sys.modules["kernel"], sys.modules["elsewhere"]
        return result.tolist(), bool(loop.stats.cache_misses)

    return run


def test_a_kernel_is_compiled_again_exactly_when_something_that_it_depends_on_changes(run_checkout):
    assert run_checkout() == ([10, 12], True)
    harmless = [
        ("@scalar", "# A comment.\n\n@scalar"),
        ("Write one number.", "Say it\n    otherwise."),
        ("scaled(item):", 'scaled(item: int) -> int:\n    """A docstring."""'),
        ("return 1", "return 2"),
        ("= 2, 0", "= 2, 5"),
    ]
    for edit in harmless:
        assert run_checkout(*edit) == ([10, 12], False), edit
    assert run_checkout("FACTOR * item", "FACTOR + item") == ([12, 13], True)
    assert run_checkout("= 2, 0", "= 3, 0") == ([10, 13], True)
    assert run_checkout("(10, 20)", "(11, 20)") == ([11, 13], True)
    assert run_checkout("first: int; second", "second: int; first") == ([20, 22], True)
    assert run_checkout() == ([10, 12], False)


@scalar
def mark_first(item, pair):
    pair.first[item] = 1.0


def test_reordering_the_fields_of_an_argument_is_not_served_stale(cache):
    for fields in ("first second", "second first"):
        pair = namedtuple("Pair", fields)(torch.zeros(1), torch.zeros(1))
        launch(mark_first, 1, CPU, pair)
        assert (pair.first.item(), pair.second.item()) == (1, 0)


def flipped(content):
    return content[:999] + bytes([content[999] ^ 1]) + content[1000:]


@pytest.mark.parametrize("damage", [flipped, lambda content: content[:500], lambda _: b""])
def test_a_damaged_kernel_is_compiled_again(run_checkout, cache, damage):
    run_checkout()
    (file,) = cache.rglob("*.kernel")
    file.write_bytes(damage(file.read_bytes()))
    assert [run_checkout(), run_checkout()] == [([10, 12], True), ([10, 12], False)]


def test_kernels_unused_for_a_month_are_deleted_and_nothing_else(run_checkout, cache):
    run_checkout()
    (used,) = cache.rglob("*.kernel")
    run_checkout("= 2, 0", "= 3, 0")
    (unused,) = set(cache.rglob("*.kernel")) - {used}
    (notes := used.with_name("notes.txt")).touch()
    for path in (used, unused, notes):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    run_checkout()
    run_checkout("= 2, 0", "= 4, 0")
    assert [path.exists() for path in (used, unused, notes)] == [True, False, True]
