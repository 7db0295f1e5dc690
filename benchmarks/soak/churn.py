"""Short lives: a scene is built, used and closed with work queued, while the others go on."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from .worker import Scene, Setting, Worker


class Churn(Scene):
    required = ("lives",)

    def __init__(self, setting: Setting, scenes: Mapping[str, Callable[[Setting], Scene]]) -> None:
        self._setting, self._scenes = replace(setting, scale=max(4, setting.scale // 4)), scenes
        self._alive: dict[int, Scene] = {}  # By thread.

    def step(self, worker: Worker) -> None:
        if worker.index not in self._alive:
            name = worker.pick(*self._scenes)
            setting = replace(self._setting, folder=self._setting.folder / name)
            self._alive[worker.index] = self._scenes[name](setting)
            worker.stream = setting.device.stream()
            worker.counts["lives"] += 1
        self._alive[worker.index].step(worker)
        if worker.chance(0.2):
            self._alive.pop(worker.index).close()

    def rest(self) -> None:
        while self._alive:
            self._alive.popitem()[1].close()

    def close(self) -> Counter[str]:
        self.rest()
        return Counter()
