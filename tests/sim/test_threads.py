import pytest

from flowsim_gym.sim import threads


@pytest.mark.parametrize("openmp", [True, False])
def test_every_part_is_done_once_and_an_interrupt_gets_through(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_OMP_PARALLEL", None)
    done = []
    threads.run_parts(done.append, 5)
    assert sorted(done) == list(range(5))

    def interrupted(part):
        if part == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run_parts(interrupted, 2)
