"""Turns each benchmark's output into the short table that the docs show."""

import itertools
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks.peers.contenders import IN_PLACE, OURS, PEERS
from quantpass.tools.timing import speedup

_FLOATS = {
    "torch.compile": "fp32, compiled",
    "torch.compile, frozen": "fp32, frozen",
    "torch.compile, bf16": "bf16, compiled",
    "torch.compile, bf16, frozen": "bf16, frozen",
    "eager": "fp32, eager",
    "eager, bf16": "bf16, eager",
}
_ALPHAS_LEFT_OUT, _FORMATS_LEFT_OUT = ("0.25", "0.75"), ("float", "Block FP8", "NVFP4")


class Case(NamedTuple):
    """The results of benchmarks.peers for one case, by contender."""

    rows: dict[str, dict[str, Any]]

    def fastest(self, names: Iterable[str]) -> str | None:
        return min((name for name in names if name in self.rows), key=self.seconds, default=None)

    def seconds(self, name: str) -> float:
        return statistics.median(self.rows[name]["times"])

    def speed(self, name: str, over: str | None = None) -> float:
        """By default, over the fastest float run."""
        return speedup(self.rows[over or str(self.fastest(_FLOATS))]["times"], self.rows[name]["times"])

    def error(self, name: str) -> str:
        return f"{self.rows[name]['sqnr']:.0f} dB" if "sqnr" in self.rows[name] else ""


def contenders(output: str) -> Case:
    return Case({row["name"]: row for row in json.loads(output)})


def models(cases: dict[str, Case], with_details: bool) -> str:
    headers = ["Case", "Speed over float", "SQNR", "Speed over the fastest peer, and its SQNR"]
    lines = []
    for title, case in cases.items():
        best, peer = str(case.fastest(_FLOATS)), case.fastest(PEERS)
        beside = [f"{_times(case.speed(IN_PLACE, peer))} {peer}", case.error(peer)] if peer else []
        line = [title.replace(" x ", " \u00d7 "), _times(case.speed(IN_PLACE)), case.error(IN_PLACE), _listed(beside)]
        details = [
            f"{1e3 * case.seconds(IN_PLACE):,.0f} ms",
            _listed([_FLOATS[best], case.error(best) if "bf16" in best else ""]),
            _times(case.speed(OURS)),
        ]
        lines.append(line + details * with_details)
    return _table(headers + ["Time", "The float run", "The backend over float"] * with_details, lines)


def generation(output: str) -> str:
    lines = []
    for title, group in itertools.groupby(_cells(output)[1:], lambda row: row[0]):
        first, *others = group
        ratios = [f"{row[1]} {_times(float(row[4].rstrip('x')))}" for row in others]
        lines.append([title if first[1] == "qp.compile" else f"{title}: {first[1]}", first[3], "; ".join(ratios)])
    (kl, size), (own_kl, own_size) = re.findall(r"KL ([\d.]+) .* cache of (.*)", output)
    note = f"On 2,048 tokens the int8 cache takes {own_size} in place of {size}, and the KL goes from {kl} to {own_kl}."
    return "\n".join([_table(["Request", "Tokens a second", "Speed over"], lines), "", note])


def vllm(output: str) -> str:
    groups = itertools.groupby(_cells(output)[1:], lambda row: row[0])
    lines = [[name, *(row[2] for row in rows)] for name, rows in groups]
    return _table(["In vLLM", "Tokens a second, 1 request", "16 requests"], lines)


def formats(output: str) -> str:
    headers, *rows = _cells(output)
    kept = [[row[0], *row[2:]] for row in rows if row[1] == "bfloat16" and row[0] not in _FORMATS_LEFT_OUT]
    return _table(["Weights", *(each.replace("1 rows", "1 row") for each in headers[2:])], kept)


def calibration(output: str) -> str:
    headers, *rows = _cells(output)
    kept = [row for row in rows if row[1] not in _ALPHAS_LEFT_OUT]
    return _table(headers, [[cell.partition(", ")[0] for cell in row] for row in kept])


def offload(output: str) -> str:
    headers, *rows = (row[1:-2] for row in _cells(output))
    return _table(headers, rows)


def export(output: str) -> str:
    headers, *rows = ([*row[:4], *row[5:]] for row in _cells(output))
    return _table(headers, rows)


def parallel(output: str) -> str:
    headers, *rows = _cells(output)
    return _table(headers[:4], [[*row[:3], _times(float(row[3]))] for row in rows])


def start(output: str) -> str:
    titles = {
        "embeddings in-place": "All the waiting in 50 embedding requests of mixed sizes, through `qp.compile`",
        "embeddings quantpass": "The same through the backend",
        "uncompiled": "Opening a converted chat model and one answer, uncompiled",
        "chat in-place": "A first chat answer, through `qp.compile`",
        "images": "ResNet-50's first answer, through `qp.compile`",
    }
    found = re.findall(r"^(.+?) ?, (?:cold|warm): (?:warm-up [\d.]+, )?[a-z ]+ ([\d.]+)", output, re.M)
    groups = itertools.groupby(found, lambda pair: pair[0])
    lines = [[titles[name], *(f"{float(seconds):.1f} s" for _, seconds in pairs)] for name, pairs in groups]
    return _table(["Case", "Cold", "Warm"], lines)


def whole(output: str) -> str:
    headers, *rows = _cells(output)
    return _table(headers, rows)


def _cells(output: str) -> list[list[str]]:
    lines = [line for line in output.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *lines = ("| " + " | ".join(row) + " |" for row in (headers, *rows))
    return re.sub(r"(?<=\d)x\b", "\u00d7", "\n".join([head, "|---" * len(headers) + "|", *lines]))


def _times(ratio: float) -> str:
    """A loss is in bold."""
    return f"{ratio:.2f}x" if round(ratio, 2) >= 1 else f"**{ratio:.2f}x**"


def _listed(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))
