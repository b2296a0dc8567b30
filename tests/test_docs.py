"""The manual's commands and code."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

import blockseg
from blockseg.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_IN_ORDER = ["first-segmentation.md", "extending.md", "solving.md", "migration.md"]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("blockseg ")]


def test_the_guides_run_as_written(tmp_path):
    for language, text in (block for name in RUN_IN_ORDER for block in blocks(ROOT / "docs" / name)):
        (tmp_path / "script.py").write_text(text)
        for arguments in (
            [["script.py"]] if language == "python" else [["-m", "blockseg.cli", *c] for c in commands(text)]
        ):
            result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, f"{text}\n{result.stderr}"
    assert (tmp_path / "out_cells_run/report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_flags_and_arguments_exist(page):
    for language, text in blocks(page):
        for name, *words in commands(text) if language == "sh" else []:
            command = main.get_command(click.Context(main), name)
            flags = {flag for parameter in command.params for flag in parameter.opts}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags
        for call in ast.walk(ast.parse(text if language == "python" else "")):
            if isinstance(call, ast.Call) and (
                name := re.fullmatch(r"blockseg\.(\w+Workflow)", ast.unparse(call.func))
            ):
                known = dict(getattr(blockseg, name[1]).get_params())
                assert {keyword.arg for keyword in call.keywords if keyword.arg} <= set(known)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
