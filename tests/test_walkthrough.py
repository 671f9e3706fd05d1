import sys
from pathlib import Path

import pytest

from dermray.walkthrough import next_steps


@pytest.mark.parametrize("path", ["/usr/bin", "{}/.venv/bin"])
def test_the_demo_ends_with_commands_that_the_users_shell_can_run(tmp_path, monkeypatch, path):
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("activate", "dermray"):
        (programs / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    monkeypatch.setenv("PATH", path.format(tmp_path))
    said = next_steps(Path("my demo"))
    assert "my demo/report.html" in said
    assert "dermray serve --model 'my demo/model' --index 'my demo/index'" in said
    assert ("source .venv/bin/activate" in said) == (path == "/usr/bin")
