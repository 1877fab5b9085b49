"""Checks the CUDA path without a GPU. Run by test_cuda.py in a process of its own, as `simulate` or `compile`."""

import sys
from types import SimpleNamespace

import numba
import torch
from numba import cuda

from flowsim_gym.adversary.manoeuvres import GENES, draft
from flowsim_gym.env.adversary_slots import adversary_views
from flowsim_gym.env.build import build_engine
from flowsim_gym.env.settings import Settings
from flowsim_gym.sim import kernels
from flowsim_gym.sim.cuda import kernel_of
from flowsim_gym.sim.state import AGENT
from flowsim_gym.world.labels import true_segmentation


def use_every_kernel(store):
    results = []
    for source, reward in [("flowsim", "epdms"), ("sensor", "dense"), ("warp", "dense")]:
        engine = build_engine(Settings(store, source=source, reward=reward, device="cpu"), 2)
        engine.reset([0, 1])
        for _ in range(2):
            engine.step(engine.simulator.expert_plans())
        results += [*engine.simulator.state, engine.latent, engine._state.tallies]
    return [*results, true_segmentation(engine.simulator, 2), *use_adversary_kernels(store)]


def use_adversary_kernels(store):
    engine = build_engine(Settings(store, source="copy", device="cpu", adversary=lambda views: views[:, 19:21]), 2)
    engine.reset([0, 1])
    sim = engine.simulator.state
    places = torch.stack([sim.slot, sim.frame, sim.adversaries[:, 0, AGENT].long().clamp(min=0), torch.arange(2)], 1)
    genes = torch.full((2, GENES), 0.4, dtype=torch.float64)
    drafts = draft(engine.simulator.scene_batch, places, genes, sim.ego[:, None].repeat(1, 5, 1), 4)
    engine.step(engine.simulator.expert_plans())
    return [*sim, adversary_views(engine.simulator, engine.specs), *drafts]


def replace_loop(run):
    """Send each launch to `run(body, items, arrays)`."""
    kernels._launch_cpu = lambda body, items, arguments: run(
        body, items, kernels._convert(arguments, torch.Tensor.numpy)
    )


def simulate(store):
    expected = use_every_kernel(store)
    replace_loop(lambda body, items, arrays: kernel_of(body)[1, items + 1](items, arrays))
    for ours, theirs in zip(use_every_kernel(store), expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-4)


def compile_(store):
    from numba.cuda import dispatcher

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    signatures = {}

    def record(body, items, arrays):
        signatures[body] = (numba.int64, numba.typeof(arrays))
        kernels.cpu_loop(body)(0, items, 1, arrays)

    replace_loop(record)
    use_every_kernel(store)
    for body, signature in signatures.items():
        ptx, _ = cuda.compile_ptx(kernel_of(body).py_func, signature, cc=(9, 0))
        assert ".entry" in ptx
        print(body.__name__)


if __name__ == "__main__":
    {"simulate": simulate, "compile": compile_}[sys.argv[1]](sys.argv[2])
