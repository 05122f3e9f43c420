"""Runs the benchmarks, and puts their tables between the markers in the docs. It takes over an hour."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.page import tables

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
OUTPUTS = ROOT / "build" / "performance"
_CASES = ("BERT 4 x 128", "BERT 1 x 32", "MiniLM padded", "ViT batch 8", "ResNet-50 batch 1", "ResNet-50 batch 16")
_CASES_AND_ROUNDS = dict.fromkeys((*_CASES, "MobileNetV3 batch 16"), 9) | {"SmolLM2 generate 128": 7}
_UNTIMED = ("quantpass, stored", "quantpass.compile, stored", "quantpass, static", "quantpass, uncompiled")
_UNTIMED += ("quantpass, no multiplies", "ONNX Runtime, fp32", "torchao")  # type: ignore[assignment]

# Each table's marker, the benchmark that it comes from, and what makes it from that one's output.
SECTIONS: dict[str, tuple[str, Callable[[str], str]]] = {
    "generation": ("generation --only context requests encoder_decoders", tables.generation),
    "serve": ("serving serve", tables.whole),
    "vllm": ("serving vllm", tables.vllm),
    "formats": ("layers --only formats", tables.formats),
    "calibration": ("smoothquant {text}", tables.calibration),
    "fp8": ("fp8 {text}", tables.whole),
    "four-bits": ("four_bits {text}", tables.whole),
    "offload": ("disk_offload --tokens 16 512 --blocks 1 4 --threads 2", tables.offload),
    "parallel": ("parallel", tables.parallel),
    "export": ("packages --rounds 9", tables.export),
    "start": ("start --only embeddings:in-place embeddings:quantpass chat:in-place images uncompiled", tables.start),
}


def _run(name: str, arguments: list[str]) -> None:
    python = str(ROOT / "build" / "vllm" / "bin" / "python") if name == "vllm" else sys.executable
    print(f"Measuring {name}", file=sys.stderr)
    command = [python, "-m", f"benchmarks.{arguments[0]}", *arguments[1:]]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    (OUTPUTS / f"{name}.txt").write_text(done.stdout)


def measure(names: list[str], text: Path | None) -> None:
    for name in names:
        if name in SECTIONS:
            _run(name, [word.format(text=text) for word in SECTIONS[name][0].split()])
        else:
            settings = "--threads", "2", "--rounds", str(_CASES_AND_ROUNDS[name]), "--json"
            _run(name, ["peers", "--only", name, "--without", *_UNTIMED, *settings])


def write() -> None:
    """A table whose benchmark has no output yet stays as it is."""
    outputs = {path.stem: path.read_text() for path in OUTPUTS.glob("*.txt")}
    made = {name: shape(outputs[name]) for name, (_, shape) in SECTIONS.items() if name in outputs}
    if cases := {name: tables.contenders(outputs[name]) for name in _CASES_AND_ROUNDS if name in outputs}:
        from benchmarks.page.chart import draw

        made |= {
            "models": tables.models(cases, with_details=True),
            "headline": tables.models(cases, with_details=False),
        }
        draw(cases, ROOT / "docs" / "speed.svg")
    for page in PAGES:
        marked = re.compile(r"(<!-- ([\w-]+) -->\n)(.*?)(\n<!-- end -->)", re.S)
        page.write_text(marked.sub(lambda found: found[1] + made.get(found[2], found[3]) + found[4], page.read_text()))


def main() -> None:
    names = [*_CASES_AND_ROUNDS, *SECTIONS]
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("--text", type=lambda given: Path(given).resolve(), help="a long text, for the tables of KL")
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="the rest keep their last outputs")
    options = parser.parse_args()
    if options.text is None and any("{text}" in SECTIONS[name][0] for name in options.only if name in SECTIONS):
        parser.error("The tables of KL need --text.")
    OUTPUTS.mkdir(parents=True, exist_ok=True)
    measure(options.only, options.text)
    write()


if __name__ == "__main__":
    main()
