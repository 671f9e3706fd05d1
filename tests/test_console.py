import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from dermray.__main__ import app
from dermray.cli.options import Commands
from dermray.console import say, warn


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | environment
    )


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("", "50% done\nleft out\n"),
        ("logging.getLogger('dermray').setLevel('WARNING')", "left out\n"),
        ("logging.disable(logging.INFO)", "left out\n"),
        ("logging.basicConfig()", "WARNING:dermray:left out\n"),
        ("logging.basicConfig(level='INFO')", "INFO:dermray:50% done\nWARNING:dermray:left out\n"),
    ],
)
def test_messages_are_shown_until_a_program_configures_logging(setup, shown):
    code = f"import logging\nfrom dermray.console import say, warn\n{setup}\n"
    assert run_python(code + "say('50% done'); warn('left out')").stderr == shown


def test_quiet_leaves_results_and_warnings():
    def count(number: int = 1):
        say("working")
        warn("left out")
        print(number)

    commands = Commands()
    commands.command()(count)
    quiet = CliRunner().invoke(commands, ["--number", "3", "--quiet"])
    assert (quiet.stdout, quiet.stderr) == ("3\n", "left out\n")
    assert CliRunner().invoke(commands, []).stderr == "working\nleft out\n"


def test_every_command_has_quiet():
    def leaves(command):
        children = getattr(command, "commands", {}).values()
        return [leaf for child in children for leaf in leaves(child)] or [command]

    commands = leaves(typer.main.get_command(app))
    assert {"score", "build", "merge"} <= {command.name for command in commands}
    assert [c.name for c in commands if "quiet" not in {p.name for p in c.params}] == []


def test_importing_keeps_the_users_environment():
    code = "import os, dermray; print(os.environ['RAY_USAGE_STATS_ENABLED'])"
    assert run_python(code, RAY_USAGE_STATS_ENABLED="1").stdout == "1\n"
