"""Times each case in a new process with empty caches, and then in a second process that finds them filled."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each case of cases.py with its argument, and how many processes run it in turn.
_RUNS = [
    ("embeddings", "in-place", 2),
    ("embeddings", "inductor", 1),
    ("embeddings", "quantpass", 2),
    ("uncompiled", "{folder}", 2),
    ("command", "{folder}", 2),
    ("chat", "in-place", 2),
    ("chat", "quantpass", 1),
    ("images", "", 2),
    ("speed", "", 1),
    ("stored", "", 1),
]


def _figures(case: str, argument: str, checkout: Path, caches: str) -> str:
    """Inductor keeps its precompiled header under TMPDIR, wherever its cache is."""
    settings = {"PYTHONPATH": str(checkout), "TMPDIR": caches, "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor"}
    command = [sys.executable, str(Path(__file__).with_name("cases.py")), case, argument]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return ", ".join(f"{name} {value:.4g}" for name, value in json.loads(result.stdout).items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as chat, or chat:in-place")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also time this other version of quantpass")
    options, here = parser.parse_args(), Path(__file__).parents[2]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "quantpass", "convert", _CHAT, folder], check=True, capture_output=True)
        for case, argument, processes in _RUNS:
            if options.only and {case, f"{case}:{argument}"}.isdisjoint(options.only):
                continue
            has_rival = options.beside and argument != "inductor"
            for checkout in [here, options.beside] if has_rival else [here]:
                with tempfile.TemporaryDirectory() as caches:
                    for state in ("cold", "warm")[:processes]:
                        figures = _figures(case, argument.format(folder=folder), checkout, caches)
                        name = " ".join([case, *[argument] * ("{" not in argument), *["(beside)"] * (checkout != here)])
                        print(f"{name}, {state}: {figures}", flush=True)


if __name__ == "__main__":
    main()
