"""The commands that the manual shows, run as a reader would, and its links."""

import os
import re
import shutil
import subprocess

import pytest

from reference.runs import BIN, ROOT, download

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def transcripts(page):
    """Each `$ command`, with the lines shown under it."""
    text = re.sub(r" \\\n +", " ", page.read_text())
    found = re.findall(r"^    \$ (.*)\n((?:    (?!\$ ).*\n)*)", text, re.MULTILINE)
    return [(command, [line[4:] for line in shown.splitlines()]) for command, shown in found]


def commands_in_readme():
    return re.findall(r"^\| `(headroom [^`]+)` \|", (ROOT / "README.md").read_text(), re.MULTILINE)


def as_pattern(shown):
    """A line of `...` stands for any lines, and one that ends in it for any rest of that line."""
    parts = [
        r"(?:.*\n)*?" if line == "..." else re.escape(line.removesuffix("...")) + (".*" * line.endswith("...")) + r"\n"
        for line in shown
    ]
    return "".join(parts)


def type_in(command, folder):
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    return subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, check=False)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", "docs/quick-start.md", "docs/check.md", "docs/planning.md", "docs/training.md"]
)
def test_each_transcript_is_what_the_command_prints(page, checkout, subtests):
    assert transcripts(ROOT / page)
    for command, shown in transcripts(ROOT / page):
        with subtests.test(command):
            done = type_in(command, checkout)
            fails = "Does not fit" in shown[0] or "Cannot run" in shown[0]
            assert done.returncode == (5 if "Cannot tell" in shown[0] else fails), done.stderr
            assert re.fullmatch(as_pattern(shown), re.sub(r"\n+", "\n", done.stdout)), done.stdout


def test_the_readmes_planning_commands_work(checkout):
    commands = [command for command in commands_in_readme() if HUB_MODEL not in command]
    assert {command.split()[1] for command in commands} == {"check", "fit", "plan", "report"}
    for command in commands:
        done = type_in(command, checkout)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.hub
def test_the_readmes_training_command_works(checkout):
    if download(HUB_MODEL) is None:
        pytest.skip("the model is out of reach")
    [command] = [command for command in commands_in_readme() if HUB_MODEL in command]
    done = type_in(f"{command} --steps 1 --global-batch 2", checkout)
    assert done.returncode == 0, done.stderr
    assert (checkout / "tuned" / "model.safetensors").stat().st_size > 2 * 134e6


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, target, anchor)
