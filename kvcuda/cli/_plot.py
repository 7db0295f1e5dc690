"""Draws the commands' plots."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path


class Plot:
    """A figure for `path`.

    The constructor checks that the figure can be saved, so that a long run does not fail at its
    end. The check leaves `path` as it was.
    """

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

    def save_hits(self, ratios: Mapping[int, float], title: str, block_size: int) -> None:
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

    def save_percentiles(
        self,
        labels: Sequence[str],
        panels: Mapping[str, Sequence[Mapping[str, float | None]]],
        title: str,
    ) -> None:
        """Draw a row for each label. `panels` maps a quantity to each row's named percentiles."""
        self.figure.set_size_inches(9 + max(map(len, labels)) / 12, 1.8 + 0.25 * len(labels))
        self.figure.suptitle(title)
        places = range(len(labels))
        grid = self.figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (quantity, rows) in zip(grid, panels.items(), strict=True):
            for name, marker in zip(rows[0], "oD|", strict=True):
                axes.plot([row[name] for row in rows], places, marker, label=name, mew=2, ms=6)
            axes.axvline(0, color="gray", linewidth=0.8)
            axes.set_xlabel(quantity)
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
            axes.grid(alpha=0.3)
        grid[0].set_yticks(places, labels, parse_math=False, usetex=False)
        grid[0].set_ylim(len(labels) - 0.5, -0.5)
        self.figure.savefig(self.path)
