"""How often episodes fail from each anchor, so that resets can favour the hard ones."""

import torch
from torch import Tensor

from flowsim_gym.env.state import EpisodeSpecs
from flowsim_gym.scenes.window import HISTORY_FRAMES, WINDOW_ANCHORS

FORGETTING = 0.3  # how far one episode moves its anchor's rate


class FailureRates:
    """Keeps a running mean by window and frame. An anchor that always fails is drawn 1 + `favour` times as often."""

    def __init__(self, windows: int, favour: float, device: torch.device) -> None:
        self.favour, self.rates = favour, torch.zeros(windows, HISTORY_FRAMES + WINDOW_ANCHORS, device=device)
        self._in_play = torch.zeros_like(self.rates)

    def odds(self, window: Tensor, frame: Tensor) -> Tensor:
        return 1 + self.favour * self.rates[window, frame].double()

    def record(self, specs: EpisodeSpecs, ended: Tensor, failed: Tensor) -> None:
        """Count the episodes that have just ended. Those in play from one anchor, such as forks, count as one."""
        place = specs.window, specs.first_frame
        sharing = self._in_play.index_put_(place, torch.ones_like(ended).float(), accumulate=True)[place]
        self._in_play.index_put_(place, torch.zeros_like(sharing))
        self.rates.index_put_(
            place, FORGETTING * ended * (failed.float() - self.rates[place]) / sharing, accumulate=True
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {"failure_rates": self.rates}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.rates.copy_(state["failure_rates"])
