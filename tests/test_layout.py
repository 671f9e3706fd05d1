import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
STAGES = ["training", "pipelines", "retrieval", "serving"]


@pytest.mark.parametrize("stage", STAGES)
def test_in_a_checkout_a_stage_cannot_be_imported_under_a_second_name(stage, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with pytest.raises(ImportError, match=f"as `dermray.{stage}`"):
        __import__(stage)


def test_the_install_gives_other_programs_no_common_name():
    names = ["dermray", *STAGES, "tests", "benchmarks"]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    found = subprocess.check_output([sys.executable, "-I", "-c", code], text=True)
    assert found.split() == ["dermray"]


def test_no_module_imports_itself_by_any_route():
    graph = grimp.build_graph("dermray", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "dermray.training.fit" in TopologicalSorter(imports).static_order()  # or a CycleError
