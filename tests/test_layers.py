"""The package's structure: what imports what."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(code, folder=ROOT):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_importing_quantpass_imports_neither_inductor_nor_other_libraries():
    result = run(
        "import sys, quantpass; print(list({'torch._inductor', 'transformers', 'diffusers'} & {*sys.modules}))"
    )
    assert result.stdout.strip() == "[]", result.stderr


def test_the_import_contracts_fail_on_wrong_imports(tmp_path):
    shutil.copytree(ROOT / "quantpass", tmp_path / "quantpass", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for file, line in [
        ("core/sizes.py", "def upwards():\n    import quantpass.compiler.backend"),
        ("offloading/ledger.py", "import quantpass.offloading.planner"),
    ]:
        with (tmp_path / "quantpass" / file).open("a") as source:
            print(line, file=source)
    result = run("import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports())", tmp_path)
    assert result.returncode == 1
    assert "quantpass.core is not allowed to import quantpass.compiler" in result.stdout
    assert "No cycles are allowed in quantpass.offloading" in result.stdout
