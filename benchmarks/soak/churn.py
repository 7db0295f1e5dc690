"""Short lives: a scene is built, used and ended, while the others go on."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from .worker import Scene, Setting, Worker

STEPS = 6


class Churn(Scene):
    required = ("lives",)

    def __init__(self, setting: Setting, scenes: Mapping[str, Callable[[Setting], Scene]]) -> None:
        self._setting, self._scenes = replace(setting, scale=max(4, setting.scale // 4)), scenes

    def step(self, worker: Worker) -> None:
        name = worker.pick(*self._scenes)
        setting = replace(self._setting, folder=self._setting.folder / name)
        scene = self._scenes[name](setting)
        guest = Worker(setting, worker.rng, worker.index)
        for _ in range(STEPS):
            scene.step(guest)
        scene.close()  # With work still queued.
        guest.settle()
        worker.counts.update({"lives": 1, "bytes compared": guest.counts["bytes compared"]})
