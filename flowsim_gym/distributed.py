"""The processes that `torchrun` starts for one job. Without it, a job has just this process.

Only the command line and the programs in agents/ join such a job. A library function defaults to `SINGLE_PROCESS`,
so it starts no collective inside a user's own distributed program. torch is imported late, to keep `--help` quick.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from flowsim_gym.errors import FlowSimError, InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor


# Once connected, gloo notices at once when a process ends, so it can wait as long as any work takes. NCCL cannot always
# tell, so it carries only tensors on GPUs, which all processes are about to send.
PATIENCE = {"start": timedelta(minutes=5), "gloo": timedelta(days=20), "nccl": timedelta(minutes=30)}


class DistributedError(FlowSimError, RuntimeError):
    """Another process of the job has stopped, or never came."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's place in a job. All must make the same calls in the same order, but for `is_main` and `shard`."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, count: int, what: str) -> slice:
        """Return this process's rows of a batch. The processes' counts differ by one at most."""
        if count < self.size:
            raise InputError(
                f"{self.size} processes cannot share {count} {what}. Give {self.size} or more, or start fewer."
            )
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather[Value](self, value: Value) -> list[Value]:
        """Return every process's value, by rank. It is pickled, so it should hold nothing that is on a GPU."""
        values = [value] * self.size
        if self.size > 1:
            with _talking() as distributed:
                distributed.all_gather_object(values, value, _group("gloo"))
        return values

    def on_main[Value](self, work: Callable[[], Value]) -> Value:
        """Do `work` in the main process alone, and return its result in all of them."""
        result: list[Any] = [work() if self.is_main else None]
        if self.size > 1:
            with _talking() as distributed:
                distributed.broadcast_object_list(result, 0, _group("gloo"))
        return result[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of all the processes' tensors, which has no gradient."""
        if self.size > 1:
            tensor = tensor.detach().contiguous().clone()
            with _talking() as distributed:
                distributed.all_reduce(tensor, group=_group("nccl" if tensor.is_cuda else "gloo"))
        return tensor.detach()

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """Give each weight the sum of all the processes' gradients, in one message."""
        if self.size > 1:
            import torch

            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            sums = self.sum(torch.cat([each.flatten() for each in gradients])).split([w.numel() for w in weights])
            for weight, gradient, total in zip(weights, gradients, sums, strict=True):
                weight.grad = gradient.copy_(total.view(weight.shape))

    def agree(self, device: torch.device, job: dict[str, Any]) -> None:
        """Refuse to go on unless all processes have the same `job`, and on GPUs one each."""
        if self.size > 1 and device.type == "cuda" and device.index != int(os.environ["LOCAL_RANK"]):
            raise InputError(
                f"Process {self.rank} would use {device}, which is another's. Start at most one process for each GPU, "
                "and give no GPU's number as the device; CUDA_VISIBLE_DEVICES chooses among them."
            )
        first, *others = self.gather(job | {"device": device.type})
        for rank, other in enumerate(others, 1):
            if differing := [key for key in first if first[key] != other.get(key)]:
                raise InputError(
                    f"Processes 0 and {rank} differ in their {', '.join(differing)}. "
                    "Give every machine the same command and the same files."
                )

    def check_shared(self, folder: Path) -> None:
        """Refuse a folder that is not one and the same for all processes."""
        if self.size > 1:
            with NamedTemporaryFile(dir=folder, prefix=".flowsim-", suffix=".partial") as mark:
                seen = self.gather(all((folder / name).exists() for name in self.gather(Path(mark.name).name)))
            if not all(seen):
                raise InputError(
                    f"The processes do not all see the same {folder}. Put it on a file system that their machines "
                    "share, or use one machine."
                )


SINGLE_PROCESS = DistributedContext()


def launched() -> DistributedContext:
    """Return where `torchrun` has put this process. RANK alone does not tell, since some clusters always set it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return SINGLE_PROCESS
    return DistributedContext(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def is_main() -> bool:
    """Return whether this is the process that prints and writes the job's results."""
    return launched().is_main


def check_single_process(job: str) -> None:
    """Refuse a job that processes cannot share, in which they would race."""
    if (size := launched().size) > 1:
        raise InputError(
            f"{job} runs in one process, not {size}. Run it without torchrun, which serves flowsim train, encode, "
            "drive and attack, and agents/grpo.py."
        )


@contextmanager
def distributed_context() -> Iterator[DistributedContext]:
    """Join the processes that `torchrun` started. The device "cuda" then means this process's own GPU."""
    import torch
    from torch import distributed

    if (dist := launched()).size == 1 or distributed.is_initialized():
        yield dist
        return
    if (gpu := int(os.environ["LOCAL_RANK"])) < torch.cuda.device_count():
        torch.cuda.set_device(gpu)
    if not dist.is_main:
        logging.getLogger("flowsim_gym").setLevel(logging.ERROR)
    try:
        distributed.init_process_group("gloo", timeout=PATIENCE["start"])
        _group("gloo")
    except RuntimeError as error:
        raise DistributedError(
            f"The processes of this job could not all meet: {error}\nSee the others' output, and check that their "
            "machines can reach each other; GLOO_SOCKET_IFNAME chooses the network interface."
        ) from error
    yield dist
    # Not after an error, when the others would never come. They learn of that as this process ends.
    dist.gather(None)
    distributed.destroy_process_group()
    _group.cache_clear()


@cache
def _group(backend: str) -> Any:
    from torch import distributed

    return distributed.new_group(backend=backend, timeout=PATIENCE[backend])


@contextmanager
def _talking() -> Iterator[Any]:
    from torch import distributed

    try:
        yield distributed
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("by peer", "Broken pipe")):
            raise
        raise DistributedError("Another process of this job has stopped. Its own output says why.") from error
