"""Speed against error: one panel a case, at the largest thread count."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.peers.contenders import BASELINE, OURS

_MARKS = {
    OURS: ("#0b62c4", "o"),
    "ONNX Runtime": ("#b4560a", "s"),
    "OpenVINO": ("#6b3fa0", "D"),
    "torchao": ("#55606b", "^"),
    "llama.cpp": ("#1d7a46", "v"),
}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    threads = max(row["threads"] for row in rows)
    rows = [row for row in rows if row["threads"] == threads and row["name"] in _MARKS and "sqnr" in row]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    if not cases:
        return
    figure = Figure((9, 2.6 * -(-len(cases) // 3) + 0.6), layout="constrained")
    panels, legend = figure.subplots(-(-len(cases) // 3), 3, sharey=True, squeeze=False).flat, {}
    for case, panel in zip(cases, panels, strict=False):
        own = [row for row in rows if row["case"] == case]
        # Each peer is placed by its own ratio to us. Two noisy ratios to fp32 could put it on the wrong side.
        ours = next(row["speed"] for row in own if row["name"] == OURS)
        for row in own:
            colour, mark = _MARKS[row["name"]]
            legend[row["name"]] = panel.scatter(ours / row["ours"], row["sqnr"], 70, colour, marker=mark, zorder=2)
        panel.set(title=case, xlim=(0, 1.15 * max(ours / row["ours"] for row in own)))
        panel.set_ylim(0, 1.15 * max(row["sqnr"] for row in rows))
        panel.grid(color="#e4e7ea")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Speed over {BASELINE} in fp32, {threads} thread(s). Up and to the right is better.")
    figure.supylabel("SQNR against fp32, dB")
    figure.legend(list(legend.values()), list(legend), loc="outside upper center", ncols=len(legend), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantpass"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
