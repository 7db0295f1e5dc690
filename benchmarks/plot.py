"""Draw docs/store_grid.png from benchmarks/results.json."""

import json

from matplotlib.figure import Figure

from . import RESULTS

PANELS = [
    ("bf16, against SGLang", "sglang", "kvcuda"),
    ("the same, L2 flushed before each replay", "sglang_flushed", "kvcuda_flushed"),
    ("bf16 into fp8, against vLLM", "vllm_fp8", "kvcuda_fp8"),
]


def main() -> None:
    run = json.loads(RESULTS.read_text())["runs"]["store"]
    grid = run["raw"]["grid_us"]
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(
        f"store in a CUDA graph on an {run['machine']['gpu']}: above 1, kvcuda is faster"
    )
    panels = [figure.add_subplot(1, len(PANELS), i + 1) for i in range(len(PANELS))]
    panels[1].sharey(panels[0])
    for axes, (title, theirs, ours) in zip(panels, PANELS, strict=True):
        for elements in sorted({point["elements"] for point in grid}):
            line = [point for point in grid if point["elements"] == elements]
            ratios = [point[theirs] / point[ours] for point in line]
            axes.plot([point["tokens"] for point in line], ratios, ".-", label=str(elements))
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(title=title, xlabel="tokens", ylabel="their time over ours")
        axes.grid(alpha=0.3)
    panels[-1].legend(title="elements a row")
    figure.savefig(RESULTS.parent.parent / "docs" / "store_grid.png", dpi=100)


if __name__ == "__main__":
    main()
