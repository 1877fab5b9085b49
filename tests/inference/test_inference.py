import copy
import gc
import itertools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from flowsim_gym.env.engine import Engine
from flowsim_gym.inference import backends as inference
from flowsim_gym.inference import cuda_graphs
from flowsim_gym.inference.backends import Inference, is_replayable
from flowsim_gym.inference.cuda_graphs import CudaGraphs
from flowsim_gym.planners.compact_sparse import CompactSparse

CPU = torch.device("cpu")
IDS = ["FlowSim-NavSim-v0", "FlowSim-NuScenes-v0"]


@pytest.fixture
def recordings(monkeypatch):
    """Stands in for CUDA's graphs, whose replays also read the buffers, and write the result, that they recorded."""
    made = []

    def record(call, device):
        made.append(result := call().clone())
        return lambda: result.copy_(call()), result

    monkeypatch.setattr(cuda_graphs, "record", record)
    return made


def test_a_graph_is_recorded_once_for_a_shape_and_its_results_are_never_overwritten(recordings):
    network = nn.Linear(4, 3).requires_grad_(False)
    run, batches = Inference(network, network, CPU, "float32", CudaGraphs(CPU)), torch.randn(3, 5, 4)
    torch.testing.assert_close([run(batch) for batch in batches], list(network(batches)))
    assert len(recordings) == 1
    torch.testing.assert_close(run(batches[0, :2]), network(batches[0, :2]))
    network.weight.data = network.weight.data * 2  # at another address
    torch.testing.assert_close(run(batches[0]), network(batches[0]))
    assert len(recordings) == 3
    network.load_state_dict(nn.Linear(4, 3).state_dict(), assign=True)
    torch.testing.assert_close(run(batches[0]), network(batches[0]))
    assert len(recordings) == 4


def test_a_large_batch_is_not_recorded(recordings, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHED_VALUES", 19)
    network, batch = nn.Linear(4, 3).requires_grad_(False), torch.randn(5, 4)
    assert Inference(network, network, CPU, "float32", CudaGraphs(CPU))(batch).equal(network(batch)) and not recordings


def test_a_back_end_that_exports_the_module_needs_only_compile():
    class Exporting:
        def compile(self, module, example):
            exported.append(len(example[0]))
            return torch.export.export(module, example).module()

    network, batch, exported = nn.Linear(4, 3).requires_grad_(False), torch.randn(5, 4), []
    run = Inference(lambda rows: network(rows).relu(), network, CPU, "float32", Exporting())
    for rows in (5, 2, 5):
        torch.testing.assert_close(run(batch[:rows]), network(batch[:rows]).relu())
    assert exported == [5, 2]


def test_living_graphs_share_no_stream_and_none_is_collected_during_a_recording(monkeypatch):
    streams, recorded_on, collecting = itertools.cycle([Mock() for _ in range(cuda_graphs.STREAMS)]), [], []

    class Graph:
        def replay(self):
            pass

    @contextmanager
    def graph(_, stream, **keywords):
        recorded_on.append(stream), collecting.append(gc.isenabled())
        yield

    standins = {"Stream": streams.__next__, "CUDAGraph": Graph, "graph": graph, "current_stream": Mock()}
    for name, standin in (standins | {"device": nullcontext, "stream": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, standin)
    value = torch.zeros(1)
    living = [cuda_graphs.record(value.clone, CPU)]
    for _ in range(40):
        cuda_graphs.record(value.clone, CPU)
    assert recorded_on.count(recorded_on[0]) == 1 and not any(collecting) and gc.isenabled()

    living += [cuda_graphs.record(value.clone, CPU) for _ in range(cuda_graphs.STREAMS)]
    replay, result = living[-1]  # for which no stream was left
    value += 1
    replay()
    assert len(recorded_on) == 40 + cuda_graphs.STREAMS and result == 1


@pytest.mark.parametrize(("memory_gb", "parts"), [(8, 9), (80, 1)])
def test_a_smaller_gpu_takes_large_latents_in_smaller_parts(monkeypatch, memory_gb, parts):
    memory = SimpleNamespace(total_memory=memory_gb * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: memory)
    assert inference.count_parts(50, 256 * 200 * 200, torch.device("cuda")) == parts


def test_a_users_autocast_or_inference_mode_changes_nothing(store):
    with torch.inference_mode():
        envs = gym.make_vec(IDS[0], 2, scenes=store, tensors=True, device="cpu")
    obs = envs.step(envs.plan(envs.reset(seed=0)[0]))[0]
    with torch.autocast("cpu", torch.bfloat16):
        inside = envs.plan(obs)
    assert inside.equal(envs.plan(obs))


@pytest.mark.parametrize("env_id", IDS)
def test_a_batch_in_parts_gives_what_it_gives_whole(store, env_id, monkeypatch):
    def play():
        envs = gym.make_vec(env_id, 11, scenes=store, tensors=True, horizon_s=(0.5, 2), device="cpu")
        envs.reset(seed=0)
        return [(obs := envs.step(envs.log_plan())[0], envs.plan(obs)) for _ in range(4)]

    whole = play()
    monkeypatch.setattr(inference, "ROWS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.testing.assert_close(play(), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("env_id", IDS)
def test_bfloat16_moves_plans_by_centimetres(store, env_id):
    plans = []
    for precision in ("float32", "bfloat16"):
        envs = gym.make_vec(env_id, 8, scenes=store, tensors=True, precision=precision)
        envs.reset(seed=0)
        obs = envs.step(envs.log_plan())[0]
        plans.append(envs.plan(obs))
        assert obs["latent"].dtype == plans[-1].dtype == torch.float32
    assert 0 < (plans[0] - plans[1])[..., :2].norm(dim=-1).mean() < 0.05


def test_a_plan_that_overrides_a_replayable_one_is_run_as_it_is(store, planner):
    class Shaky(CompactSparse):
        def plan(self, latent, status, state, generator):
            assert not torch.is_autocast_enabled(latent.device.type)
            return torch.rand(len(latent), 8, 3, generator=generator, device=latent.device), state

    shaky = Shaky()
    shaky.load_state_dict(planner.state_dict())
    assert is_replayable(copy.deepcopy(planner).plan) and not is_replayable(shaky.plan)
    env = gym.make(IDS[0], scenes=store, planner=shaky, precision="bfloat16").unwrapped
    assert env.plan(env.reset(seed=0)[0]).max() < 1


def test_what_a_step_returns_can_be_changed_and_trained_on(store):
    envs = gym.make_vec(IDS[0], 2, scenes=store, tensors=True, device="cpu")
    obs = envs.step(envs.plan(envs.reset(seed=0)[0]))[0]
    weight = torch.ones((), requires_grad=True)
    sum((weight * each.mul_(2)).sum() for each in (envs.plan(obs), *obs.values())).backward()
    assert weight.grad != 0


class HostReads(TorchDispatchMode):
    """Notes each operation that on a GPU would wait for it, or that a graph could not hold."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "lift_fresh", "is_nonzero", "item")

    def __init__(self):
        super().__init__()
        self.found, self.count = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, self.count = operation.overloadpacket.__name__, self.count + 1
        masks = name.startswith("index") and isinstance(arguments[1], list | tuple) and arguments[1]
        if name in self.WAITING or any(each is not None and each.dtype == torch.bool for each in masks or ()):
            self.found.append(name)
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.parametrize("keywords", [{}, {"reward": "epdms", "favour_failures": 5, "actions": "residual"}])
def test_as_it_runs_on_a_gpu_a_step_reads_nothing_back(store, env_id, keywords, monkeypatch):
    envs = gym.make_vec(env_id, 4, scenes=store, tensors=True, device="cpu", autoreset_mode="SameStep", **keywords)
    monkeypatch.setattr(Engine, "_rows_worth_picking", lambda self, mask: None)
    monkeypatch.setattr(envs.engine.finite_check, "deferred", True)
    monkeypatch.setattr(envs.engine.finite_check, "add", lambda *_: None)  # it reads only its copy on the host
    obs = envs.reset(seed=0)[0]
    for _ in range(2):  # the first step sets things up
        with HostReads() as reads:
            obs = envs.step(torch.zeros(4, 5) if keywords else envs.plan(obs))[0]
    assert reads.count > 100 and not reads.found
