"""Runs the manual. Each page starts in a folder of small synthetic volumes, and its code blocks run in order."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from scipy import ndimage

import blockseg
from blockseg.cli import COMMANDS, main
from blockseg.engine.config.files import load_config
from blockseg.kernels.fragments.tissue import synthetic_tissue
from blockseg.targets import find_target
from blockseg.tools.site.configs import public_configs
from tests.stages.predict.networks import save_darkness
from tests.support import view
from tests.targets.site import Site, wait_for

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OFFSETS = [(-1, 0, 0), (0, -1, 0), (0, 0, -1), (-4, 0, 0), (0, -4, 0), (0, 0, -4)]

NOT_RUN = {  # the start of a command, and why
    "scripts/": "installs the clone; .ci/run calls scripts/test, and the demo from a new install",
    "pip install": "changes the environment; .ci/run installs the package",
    "conda env create": "downloads an environment; .ci/run makes the same one",
    "docker ": "needs a container engine and the user's registry",
    "export BLOCKSEG_DATA": "names the user's folders",
    "python benchmarks/": "takes minutes, on data that is not part of the project",
}


class Block(NamedTuple):
    language: str
    text: str
    text_before: str

    @property
    def commands(self):
        return self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []

    @property
    def needs_slurm(self):
        return bool(re.search(r"--target slurm|target=.slurm|^sbatch ", self.text, re.M))


def blocks(page):
    fences = re.finditer(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [Block(fence[1], fence[2], fence.string[: fence.start()]) for fence in fences]


def pages_with(wanted):
    pages = [page for page in PAGES if any(map(wanted, blocks(page)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def workplace(tmp_path, monkeypatch, small_demo):
    """Make the files that the pages name, and go there."""
    monkeypatch.chdir(tmp_path)
    boundaries, truth = synthetic_tissue((24, 48, 48))
    raw = np.uint8(255 - 255 * boundaries)
    volumes = {
        "in.h5": {
            "raw": raw,
            "boundaries": boundaries,
            "affinities": np.float32([truth == np.roll(truth, np.negative(each), (0, 1, 2)) for each in OFFSETS]),
            "truth": truth,
            "fragments": ndimage.label(boundaries < 0.2)[0],
            "nuclei": truth * (ndimage.distance_transform_edt(boundaries < 0.5) > 3),
        },
        "training.h5": dict(zip(("boundaries", "truth"), synthetic_tissue((24, 48, 48), seed=1), strict=True)),
        "truth.h5": {"labels": truth[8:, 16:, 16:]},
        "export.h5": {"exported_data": np.stack([1 - boundaries, boundaries])},
    }
    for name, datasets in volumes.items():
        with h5py.File(name, "w") as file:
            file.update(datasets)
    save_darkness("unet.onnx")
    save_darkness("two_classes.onnx", (1, -1))
    Path("slices").mkdir()
    for z, plane in enumerate(raw):
        tifffile.imwrite(f"slices/z{z}.tif", plane)
    Path("stacks").mkdir()
    for name, stack in {"a": boundaries, "b": boundaries[::-1]}.items():
        tifffile.imwrite(f"stacks/{name}.tif", stack)
    shutil.copytree(ROOT / "configs", "configs")


def succeed(*arguments):
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, f"{arguments}\n{result.stdout}{result.stderr}"
    return result.stdout + result.stderr


def run_command(line):
    """Bash reads the line. blockseg then gets its words in this process, whose workers are warm."""
    if not line.startswith("blockseg "):
        return succeed("bash", "-euc", line)
    words = succeed("bash", "-euc", f"blockseg() {{ printf '%s\\0' \"$@\"; }}; {line}").split("\0")[:-1]
    if words[0] == "view":
        return view(*words[1:])
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.output


def run_shell(block):
    return "".join(run_command(line) for line in block.commands if not line.startswith(tuple(NOT_RUN)))


def run_python(block):
    named = re.search(r"Save it as `(\w+\.py)`:\s*$", block.text_before)
    Path(name := named[1] if named else "script.py").write_text(block.text, encoding="utf-8")
    return succeed(sys.executable, name)


def load_json(block):
    """The block is the content of the config file that was named last."""
    name = re.findall(r"(\w+)\.config\b", block.text_before)[-1]
    Path(f"{name}.config").write_text(block.text, encoding="utf-8")
    assert load_config({kind.file: kind for kind in public_configs()}[name], ".", {}).model_fields_set


def load_entry_point(block):
    """The block is the pyproject.toml of a package that adds a target."""
    ((group, entries),) = tomllib.loads(block.text)["project"]["entry-points"].items()
    ((name, value),) = entries.items()
    installed = metadata.EntryPoints([metadata.EntryPoint(name, value, group)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metadata, "entry_points", installed.select)
        with pytest.raises(ModuleNotFoundError, match=value.partition(".")[0]):
            find_target(name)


RUNNERS = {"sh": run_shell, "python": run_python, "json": load_json, "toml": load_entry_point}


def run_blocks(page, *, slurm):
    for block in blocks(page):
        if block.language != "text" and (slurm or not block.needs_slurm):
            assert block.language in RUNNERS, f"Mark this block as text or one of {list(RUNNERS)}:\n{block.text}"
            output = RUNNERS[block.language](block) or ""
            assert "Warning" not in output, f"{block.text}\n{output}"


@pytest.mark.slow
@pages_with(lambda block: block.language != "text" and not block.needs_slurm)
def test_the_page_runs_as_written(page, workplace):
    run_blocks(page, slurm=False)


@pytest.fixture(scope="module")
def slurm_environment():
    site = Site.named("slurm")
    site.require()
    with site.running():
        yield site.environment()


@pytest.mark.scheduler
@pages_with(lambda block: block.needs_slurm)
def test_the_page_runs_as_written_on_slurm(page, workplace, slurm_environment, monkeypatch):
    Path("scratch").mkdir()
    for name, value in (slurm_environment | {"SCRATCH": str(Path("scratch").absolute())}).items():
        monkeypatch.setenv(name, value)
    run_blocks(page, slurm=True)
    wait_for(lambda: not succeed("squeue", "--noheader"))
    assert set(re.findall(r"JobState=(\w+)", succeed("scontrol", "show", "jobs"))) <= {"COMPLETED"}


def test_every_exemption_is_needed():
    commands = [line for page in PAGES for block in blocks(page) for line in block.commands]
    assert [start for start in NOT_RUN if not any(line.startswith(start) for line in commands)] == []


def test_the_manual_names_every_command_public_name_and_workflow_parameter():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    public = [name for name in blockseg.__all__ if name != "__version__"]
    workflows = [getattr(blockseg, name) for name in public if name.endswith("Workflow")]
    parameters = {re.sub("_(path|key)$", "", name) for kind in workflows for name in kind.get_param_names()}
    flags = [flag for option in main.get_command(None, "run").params for flag in option.opts if flag[0] == "-"]
    names = [*(f"blockseg {name}" for name in COMMANDS), *flags, *public, *parameters]
    assert [name for name in names if name not in manual] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8").partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
