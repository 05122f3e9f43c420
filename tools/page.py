"""`quantpass explain --html`: one page, with no script and no outside file, that charts each layer."""

from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from quantpass import Report
from quantpass.core.report import Layer, decibels
from quantpass.errors import OptionError
from quantpass.tools.layer_measurements import Measured


def write_page(path: Path, title: str, report: Report, measured: dict[str, Measured]) -> None:
    rows = [_row(layer, measured.get(layer.name)) for layer in report.layers]
    tops = {key: max((v for row in rows for v in row[key] or ()), default=0) or 1 for key in ("error", "time", "peak")}
    # A head can take twenty times as long as any other layer, and would flatten their bars.
    times = sorted(max(row["time"]) for row in rows if row["time"])
    tops["time"] = min(tops["time"], 3 * times[len(times) // 2]) if times else 1
    source = (resources.files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(title=title, report=report, rows=rows, tops=tops)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise OptionError(f"Cannot write {path} ({error.strerror}). Give --html another path.") from error


def _row(layer: Layer, measured: Measured | None) -> dict[str, Any]:
    return {
        "layer": layer,
        "error": None if layer.error is None else (layer.error,),
        "sqnr": None if layer.error is None else decibels(layer.error),
        "time": measured and measured.milliseconds,
        "peak": measured and measured.outliers,
    }
