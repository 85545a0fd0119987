"""Every command and Python example in the docs runs, page by page in an empty folder, with training cut short."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from relode.cli import main
from relode.cli.config.groups import FOLDER, GROUPS, options
from relode.cli.config.settings import Settings
from relode.training.options import FIXED, TrainerOptions

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
# These install, serve or benchmark.
UNRUN = ("scripts/", "pip ", "source ", "tensorboard ", "python scripts/", ".ci/")
UNCAPPED = ("-h", "--help", "--cfg", "resume=", "trainer.max_steps=", "action=", "model=square", "model=poly")
# Other tests run commands like theirs.
SLOW = ("sweeps", "experiments", "runs", "flows", "control", "gradients", "equations", "modules", "series")


def run_line(line):
    if not line.startswith("relode"):
        subprocess.run(["bash", "-ec", line], check=True)
        return
    words = shlex.split(line, comments=True)[1:]
    is_capped = not any(word.startswith(UNCAPPED) for word in words)
    try:
        code = main(words + ["trainer.max_steps=6"] * is_capped)
    except SystemExit as ending:  # after --help
        code = ending.code
    assert code == 0, line


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES],
)
@pytest.mark.posix
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "example"}
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                if line.strip() and not line.startswith(("#", *UNRUN)):
                    run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_names_every_key():
    keys = {f"{group}.{key}" for group in GROUPS for own in options(group).values() for key in own}
    keys |= {f"trainer.{key}" for key in [*TrainerOptions.model_fields, *FIXED]} | set(
        Settings.model_fields
    ) - {"trainer"}
    reference = (ROOT / "docs" / "configuration.md").read_text()
    assert not [key for key in sorted(keys) if not re.search(f"`{key}[`=]", reference)]


def test_the_list_of_experiments_is_whole():
    listed = (ROOT / "docs" / "experiments.md").read_text()
    assert not [
        path.stem for path in (FOLDER / "experiment").glob("*.yaml") if f"`{path.stem}`" not in listed
    ]
