"""Shows pictures in a window on the screen."""

import os
import time
from typing import Any, ClassVar

import numpy as np

from flowsim_gym.errors import MissingError
from flowsim_gym.files import require

POLL_S, WIDEST_PX = 0.02, 1280
UNSEEN_DRIVERS = ("offscreen", "dummy", "evdev")  # what SDL falls back on, in silence, where there is no screen


class Viewer:
    """Shows pictures in a window, which opens at the first. Once the user closes it, they are dropped at once."""

    _open: ClassVar[list[Any]] = []  # the windows of all viewers, which share one queue of events

    def __init__(self) -> None:
        self._due_s = 0.0
        self._window: Any = None

    def show(self, picture: np.ndarray, fps: float) -> None:
        """Show an RGB picture (rows, columns, 3), no sooner than 1 / fps after the last."""
        if self._window is None:
            self._window = _new_window(picture.shape[1::-1])
            self._open.append(self._window)
        import pygame

        while self._is_open() and (wait_s := self._due_s - time.monotonic()) > 0:
            time.sleep(min(wait_s, POLL_S))
        if self._window in self._open:
            screen, image = self._window.get_surface(), pygame.surfarray.make_surface(picture.swapaxes(0, 1))
            place = image.get_rect().fit(screen.get_rect())
            screen.fill("black")
            screen.blit(pygame.transform.smoothscale(image, place.size), place)
            self._window.flip()
            self._due_s = time.monotonic() + 1 / fps

    def close(self) -> None:
        """Close the window. A later picture opens a new one."""
        self._destroy(self._window)
        self._window = None

    def _is_open(self) -> bool:
        import pygame

        for event in pygame.event.get():
            if event.type == pygame.WINDOWCLOSE:
                self._destroy(event.window)
        return self._window in self._open

    def _destroy(self, window: Any) -> None:
        if window in self._open:
            self._open.remove(window)
            window.destroy()


def _new_window(size: tuple[int, ...]) -> Any:
    require("render", 'render_mode="human"', "pygame")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or else SDL swallows SIGTERM
    import pygame

    if not hasattr(pygame, "Window"):
        raise MissingError(
            'render_mode="human" needs pygame-ce 2.5.2 or later, and another pygame is installed. '
            "Run: pip uninstall pygame pygame-ce, and then install this package's `render` extra."
        )
    cure = 'Run it on a desktop, or use render_mode="rgb_array" and record a video.'
    try:
        pygame.display.init()
    except pygame.error as error:
        raise MissingError(f'render_mode="human" could not reach the display: {error}. {cure}') from error
    if pygame.display.get_driver() in UNSEEN_DRIVERS and not os.environ.get("SDL_VIDEODRIVER"):
        pygame.display.quit()
        raise MissingError(f'render_mode="human" needs a display, and there is none. {cure}')
    return pygame.Window("FlowSim", [min(each, each * WIDEST_PX // size[0]) for each in size], resizable=True)
