"""The source keeps its shape: no modules import each other, and few reach into another object's private members."""

import graphlib
import re
from pathlib import Path

import grimp

import kajitori

MOST_PRIVATE_ACCESSES = 20


def circle_in(package):
    """Returns one circle of imports that happen at run time, those inside functions among them."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other():
    assert circle_in("kajitori") is None


def test_a_circle_through_a_function_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    for name, source in {
        "__init__": "",
        "a": "import circular.b",
        "b": "def f():\n import circular.a",
    }.items():
        (package / f"{name}.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(circle_in("circular")) == {"circular.a", "circular.b"}


def test_each_of_the_few_private_accesses_says_why():
    sources = (file.read_text(encoding="utf-8") for file in Path(kajitori.__file__).parent.rglob("*.py"))
    excused = [found for source in sources for found in re.findall(r"noqa:.*SLF001(.*)", source)]
    assert 0 < len(excused) <= MOST_PRIVATE_ACCESSES
    assert all(reason.strip() for reason in excused)


def test_each_source_file_that_the_docs_name_exists():
    source = Path(kajitori.__file__).parent
    packages = "|".join(folder.name for folder in source.iterdir() if folder.is_dir())
    root = Path(__file__).parents[1]
    text = "".join(page.read_text(encoding="utf-8") for page in [*root.glob("*.md"), *root.glob("docs/*.md")])
    named = set(re.findall(rf"`(?:src/kajitori/)?((?:{packages})/[a-z_/]+\.py)`", text))
    assert named and [path for path in named if not (source / path).exists()] == []
