"""Draw docs/store_grid.png and docs/link.png from benchmarks/results.json."""

import json
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from . import RESULTS

PANELS = [
    ("bf16, against SGLang", "sglang", "kvcuda"),
    ("the same, L2 flushed before each replay", "sglang_flushed", "kvcuda_flushed"),
    ("bf16 into fp8, against vLLM's Triton kernel", "vllm_fp8", "kvcuda_fp8"),
]


def draw_store(run: dict[str, Any]) -> Figure:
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
    return figure


def draw_link(offload: dict[str, Any], packed: dict[str, Any]) -> Figure:
    """Each rival that was measured, against the plain copy of its own run."""
    known = {
        "batched DMA": (offload["raw"]["milliseconds"], "dma_"),
        "vLLM's Triton kernel": (offload["raw"]["milliseconds"], "vllm_"),
        "SGLang's kernel": (offload["raw"]["milliseconds"], "sglang_"),
        "kvcuda": (offload["raw"]["milliseconds"], "kvcuda_"),
        "kvcuda, packed": (packed["raw"]["real_ms"], ""),
    }
    rivals = {name: run for name, run in known.items() if f"{run[1]}offload" in run[0]["8_heads"]}
    width = 1 / (len(rivals) + 1)
    cases = [(way, heads) for way in ("offload", "retrieve") for heads in (8, 1)]
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.add_subplot()
    for i, (name, (shapes, prefix)) in enumerate(rivals.items()):
        times = [(way, shapes[f"{heads}_heads"]) for way, heads in cases]
        shares = [ms[f"link_{way}"] / ms[prefix + way] for way, ms in times]
        places = np.arange(len(cases)) + (i - (len(rivals) - 1) / 2) * width
        bars = axes.bar(places, shares, width, label=name)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=1, bbox=backing)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(cases)), [f"{way}, KV heads: {heads}" for way, heads in cases])
    axes.set(ylabel="speed over one plain pinned copy's")
    axes.set(title=f"1 GiB of scattered blocks on an {offload['machine']['gpu']}")
    figure.legend(loc="outside lower center", ncols=len(rivals))
    return figure


def main() -> None:
    runs, docs = json.loads(RESULTS.read_text())["runs"], RESULTS.parent.parent / "docs"
    draw_store(runs["store"]).savefig(docs / "store_grid.png", dpi=100)
    draw_link(runs["offload"], runs["packed"]).savefig(docs / "link.png", dpi=100)


if __name__ == "__main__":
    main()
