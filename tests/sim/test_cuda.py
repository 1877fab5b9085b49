import os
import subprocess
import sys

import gymnasium as gym
import pytest
import torch
from support.paths import ROOT

from flowsim_gym.errors import InputError

ID = "FlowSim-NavSim-v0"


def stand_in(job, store, **environment):
    command = [sys.executable, ROOT / "tests/support/cuda_standins.py", job, store.path]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_kernels_in_the_cuda_simulator_agree_with_the_cpu(store):
    stand_in("simulate", store, NUMBA_ENABLE_CUDASIM="1")


def test_kernels_compile_for_an_h100(store):
    pytest.importorskip("numba_cuda")
    assert {"advance", "plan_expert", "write_conditions", "render_sensors", "judge_run", "write_draft"} <= set(
        stand_in("compile", store).split()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("reward", ["dense", "epdms"])
def test_cuda_agrees_with_the_cpu(store, reward):
    cpu, gpu = (
        gym.make_vec(ID, 32, scenes=store, tensors=True, device=device, reward=reward, precision="float32")
        for device in ("cpu", "cuda")
    )
    cpu.reset(seed=0), gpu.reset(seed=0)
    for _ in range(20):
        plans = cpu.expert_plan()
        for ours, theirs in zip(gpu.step(plans.cuda())[:4], cpu.step(plans)[:4], strict=True):
            torch.testing.assert_close(ours, theirs, atol=3e-2, rtol=1e-2, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("env_id", [ID, "FlowSim-NuScenes-v0"])
@pytest.mark.parametrize(("envs", "tensors"), [(1, False), (8, True), (512, False)])
def test_graphs_and_bfloat16_on_cuda_plan_as_the_cpu_does(store, env_id, envs, tensors):
    cpu = gym.make_vec(env_id, envs, scenes=store, device="cpu")
    gpu = gym.make_vec(env_id, envs, scenes=store, device="cuda", tensors=tensors, precision="bfloat16")
    assert gpu.engine.device.type == ("cpu" if envs == 1 else "cuda")
    cpu.reset(seed=0), gpu.reset(seed=0)
    for _ in range(5):
        plans = cpu.expert_plan()
        ours, theirs = (torch.as_tensor(env.plan(env.step(plans)[0])).cpu() for env in (gpu, cpu))
        assert (ours - theirs)[..., :2].norm(dim=-1).mean() < 0.1


@pytest.mark.gpu
def test_a_step_on_cuda_does_not_wait_for_the_device(store):
    envs = gym.make_vec(ID, 32, scenes=store, tensors=True, device="cuda", horizon_s=1, precision="bfloat16")
    obs, _ = envs.reset(seed=0)
    obs, *_ = envs.step(envs.plan(obs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            obs, *_ = envs.step(envs.plan(obs))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_on_cuda_a_nan_action_leaves_its_env_unmoved_and_raises_later(store):
    envs = gym.make_vec(ID, 2, scenes=store, tensors=True, device="cuda")
    frames, plans = envs.reset(seed=0)[1]["frame"], envs.log_plan()
    plans[1] = torch.nan
    assert (envs.step(plans)[4]["frame"] - frames).tolist() == [1, 0]
    with pytest.raises(InputError, match="envs 1 in an earlier step"):
        envs.step(envs.log_plan())
    envs.step(envs.log_plan())
