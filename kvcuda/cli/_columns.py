"""Finds each transfer's cells in a row, going by the header of a kvcuda or TensorRT-LLM file."""

import re
from collections.abc import Iterator, Sequence

# Columns are matched by their letters alone, since data frames add numbers to repeated names.
NAMES = {
    "requestid": "RequestID",
    "delay": "Delay",
    "delayms": "Delay",
    "duration": "Duration",
    "durationms": "Duration",
    "timeduration": "Duration",
    "bandwidth": "Bandwidth",
    "bandwidthgbps": "Bandwidth",
    "peer": "Peer",
    "bytes": "Bytes",
    "linkbytes": "LinkBytes",
    "status": "Status",
}
FIGURES = "Delay", "Duration", "Bandwidth"  # TensorRT-LLM repeats them for each peer.


def known_names(header: Sequence[str]) -> list[str | None]:
    return [NAMES.get(re.sub("[^a-z]", "", cell.lower())) for cell in header]


class Columns:
    """A header's layout. kvcuda's rows have one transfer, and TensorRT-LLM's one for each peer."""

    def __init__(self, header: Sequence[str]) -> None:
        self.header, names = header, known_names(header)
        places: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            if name:
                places.setdefault(name, []).append(index)
        # Only TensorRT-LLM's oldest files, which say TimeDuration, have no delay.
        is_oldest_format = any("timeduration" in cell.lower() for cell in header)
        self._figures = FIGURES[1:] if is_oldest_format else FIGURES
        for name in self._figures:
            if name not in places:
                unit = "Gbps" if name == "Bandwidth" else "ms"
                raise ValueError(f"the header has no column {name}({unit})")
        repeats = [places.pop(name) for name in self._figures]
        order = tuple(name for name in names if name in self._figures)
        if len(order) > len(repeats) and order != self._figures * len(repeats[0]):
            raise ValueError(f"the header must repeat {', '.join(self._figures)}, in that order")
        self._peers: list[Sequence[int]] = list(zip(*repeats, strict=True))
        for name, indices in places.items():
            if len(indices) > 1:
                raise ValueError(f"the header has {len(indices)} columns named {name}")
        self._common_columns = [(name, indices[0]) for name, indices in places.items()]
        self._is_ours = not places.keys().isdisjoint(("Peer", "Bytes", "Status"))
        if self._is_ours and len(self._peers) > 1:
            raise ValueError("the header has kvcuda's columns, but repeats its figures")
        self._width = max(index for index, cell in enumerate(header) if cell) + 1
        self._may_add_peers = not self._is_ours and self._width - 1 in self._peers[-1]

    def split(self, row: list[str]) -> Iterator[dict[str, str]]:
        """The cells of each of the row's transfers, by name. `row` must not end in empty cells."""
        peers, size = self._peers, len(self._figures)
        if len(row) > self._width:  # TensorRT-LLM's header has only the first request's peers.
            if not self._may_add_peers or (len(row) - self._width) % size:
                raise ValueError(f"it has {len(row)} cells, but the header has {self._width}")
            peers = peers + [range(at, at + size) for at in range(self._width, len(row), size)]
        common = {name: row[at] if at < len(row) else "" for name, at in self._common_columns}
        for number, places in enumerate(peers):
            if number and min(places) >= len(row):
                break
            figures = [row[at] if at < len(row) else "" for at in places]
            if number == 0 or any(figures):
                cells = dict(zip(self._figures, figures, strict=True))
                yield {"Peer": f"#{number}", **common, **cells}
