import numba
import pytest
import torch
from filelock import FileLock, Timeout
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from support.paths import CPU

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
