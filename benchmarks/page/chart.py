"""Speed against error, with a panel for each case that has a peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.page.tables import Case
from benchmarks.peers.contenders import IN_PLACE, PEERS

_MARKS = {IN_PLACE: ("#0b62c4", "o"), "ONNX Runtime": ("#b4560a", "s"), "OpenVINO": ("#6b3fa0", "D")}


def draw(cases: dict[str, Case], path: Path) -> None:
    cases = {title: case for title, case in cases.items() if case.fastest(PEERS) and case.error(IN_PLACE)}
    lines = max(-(-len(cases) // 3), 1)
    figure = Figure((9, 2.6 * lines + 0.6), layout="constrained")
    panels, legend = figure.subplots(lines, 3, sharey=True, squeeze=False).flat, {}
    for (title, case), panel in zip(cases.items(), panels, strict=False):
        # Each peer is placed by its own ratio to us. Two noisy ratios to float could put it on the wrong side.
        speeds = {name: case.speed(IN_PLACE) / case.speed(IN_PLACE, name) for name in _MARKS if name in case.rows}
        for name, speed in speeds.items():
            colour, mark = _MARKS[name]
            legend[name] = panel.scatter(speed, case.rows[name]["sqnr"], 70, colour, marker=mark, zorder=2)
        panel.set(title=title, xlim=(0, 1.15 * max(speeds.values())), ylim=(-6, 45))
        panel.grid(color="#e4e7ea")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Speed over the fastest float run, on two threads. Up and to the right is better.")
    figure.supylabel("SQNR against fp32, dB")
    figure.legend(list(legend.values()), list(legend), loc="outside upper center", ncols=len(legend), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantpass"}):
        figure.savefig(path, metadata={"Date": None})
