import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "xaikit":
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


def test_imports_point_down_the_documented_layout():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    rows = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `")]
    names = [name for row in rows for name in re.findall(r"`(\w+)(?:/|\.py)`", row)]
    depth = {name: i for i, name in enumerate([*names, "__version__"])}
    for file in (ROOT / "xaikit").rglob("*.py"):
        home = file.relative_to(ROOT / "xaikit").parts[0].removesuffix(".py")
        for other, *_ in [] if home.startswith("__") else imported_parts(file):
            assert depth[other] >= depth[home], f"{file.name} imports {other}"
            assert (home, other) != ("metrics", "explainers")


def test_no_formula_imports_the_kernels():
    for file in [*ROOT.glob("xaikit/explainers/*.py"), *ROOT.glob("xaikit/metrics/*.py")]:
        assert not any("kernels" in parts for parts in imported_parts(file))
