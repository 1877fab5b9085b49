import json

import numpy as np
from support.golden import RECORD, rollouts


def test_seeded_rollouts_give_the_recorded_results(store):
    """The tolerance allows for other CPUs, whose networks round differently."""
    found, recorded = rollouts(store), json.loads(RECORD.read_text())
    assert found.keys() == recorded.keys()
    for name, values in recorded.items():
        np.testing.assert_allclose(found[name], values, atol=0.02, err_msg=name)
