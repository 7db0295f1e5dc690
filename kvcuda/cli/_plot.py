"""Draws hits against capacity."""

import io
from collections.abc import Mapping
from pathlib import Path


class Plot:
    """Making one shows that it can be saved, before a long run, and leaves `path` as it was."""

    def __init__(self, path: Path) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            hint = "pip install 'kvcuda[cli]'"
            raise ImportError(f"--plot needs matplotlib ({error}): {hint}") from None
        self.path = path
        self.figure = Figure(figsize=(7, 4.2), dpi=120, layout="constrained")
        if not path.suffix:
            raise ValueError(f"--plot is {path}, but must end in a format, such as .png or .svg")
        try:
            self.figure.savefig(io.BytesIO(), format=path.suffix[1:])
            existed = path.exists()
            path.open("ab").close()
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"cannot write --plot {path}: {error}") from None
        if not existed:
            path.resolve().unlink()

    def save(self, ratios: Mapping[int, float], title: str, block_size: int) -> None:
        sizes = sorted(ratios)
        axes = self.figure.add_subplot()
        axes.plot(sizes, [ratios[size] for size in sizes], "o-")
        axes.set_title(title, parse_math=False)
        axes.set(xscale="log", xlabel=f"capacity, in blocks of {block_size} tokens")
        axes.set(ylim=(0, None), ylabel="token hit ratio")
        axes.yaxis.set_major_formatter("{x:.1%}")
        if len(sizes) <= 8:
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.minorticks_off()
        axes.grid(alpha=0.3)
        self.figure.savefig(self.path)
