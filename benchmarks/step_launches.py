"""Count what the host starts in one step of the vector env with tensors, the planner's call included.

python benchmarks/step_launches.py [STORE] [--envs N] [--device DEVICE]
"""

import argparse
import json
from collections import Counter

from torch.profiler import profile

from flowsim_gym.bench.stepping import vector
from flowsim_gym.bench.timing import WARM_UP_CALLS

STEPS = 10
# The calls of CUDA's runtime and driver that put work on a stream. Their full names have suffixes, such as Ex or Async.
LAUNCHES = tuple(prefix + call for prefix in ("cuda", "cu") for call in ("Launch", "GraphLaunch", "Memcpy", "Memset"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", default="builtin:train")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--device")
    args = parser.parse_args()

    engine, step = vector(args.envs, scenes=args.store, device=args.device, tensors=True)
    for _ in range(WARM_UP_CALLS):
        step()
    with profile(acc_events=True) as profiler:
        for _ in range(STEPS):
            step()
    events = profiler.events()
    operations = sum(event.name.startswith("aten::") and event.cpu_parent is None for event in events)
    launches = Counter(event.name for event in events if event.name.startswith(LAUNCHES))
    report = {
        "device": str(engine.device),
        "envs": args.envs,
        "torch_operations_per_step": operations / STEPS,
        "launches_per_step": launches.total() / STEPS if launches else None,  # None where the profiler saw no GPU
        "launches_per_step_by_call": {name: count / STEPS for name, count in launches.items()},
    }
    print(json.dumps(report, indent=2))
