"""The processes that `torchrun` starts for one job. Without it, the team is this process alone."""

import os


def leads() -> bool:
    """Whether this is the process that prints and writes the job's results."""
    return os.environ.get("RANK", "0") == "0"
