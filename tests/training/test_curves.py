"""A run's curves, as TensorBoard itself reads them."""

from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flowsim_gym.errors import DiskFullError
from flowsim_gym.training import run as runs


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_gives_a_clear_error_and_the_run_resumes_with_whole_curves(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(runs, "CHECKPOINT_S", 0)
    out, model = tmp_path / "out", torch.nn.Linear(1, 1)
    with pytest.raises(DiskFullError, match="Free some space"), runs.Run(out, {}, [model], 3) as run:
        run.log(1, {"loss": torch.tensor(1.0)})
        run.advance(1)
        run.log(2, {"loss": 9.0})  # after the checkpoint, so the resumed run replaces it
        (file,) = tmp_path.glob("out.tensorboard/events*")
        file.rename(tmp_path / "kept")
        file.symlink_to("/dev/full")
        run.log(3, {"loss": 9.0})
    assert "Traceback" not in capfd.readouterr().err
    (tmp_path / "kept").replace(file)
    with runs.Run(out, {}, [model], 3) as run:
        run.log(2, {"loss": 0.5})
    points = EventAccumulator(f"{out}.tensorboard").Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [(1, 1.0), (2, 0.5)]
