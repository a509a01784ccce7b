"""No output replaces an input, another output, or a file of another kind."""

import shutil

import pytest

from reference.runs import ROOT, run

JOB = ["--model", "gpt2", "--gpu", "t4", "--gpus", 1, "--seq-len", 64]
OUTPUTS = [("plan", "--out", ".json"), ("fit", "--html", ".html"), ("fit", "--trace", ".json")]
OUTPUTS += [("report", "--out", ending) for ending in (".html", ".md", ".csv", ".json")]


@pytest.mark.parametrize(("command", "flag", "ending"), OUTPUTS)
def test_an_output_replaces_only_an_earlier_one_of_its_kind(command, flag, ending, tmp_path):
    ours, theirs = tmp_path / f"ours{ending}", tmp_path / f"theirs{ending}"
    assert [run(command, *JOB, flag, ours).returncode for _ in range(2)] == [0, 0]
    theirs.write_text('{"mine": 1}')
    done = run(command, *JOB, flag, theirs)
    assert (done.returncode, "that headroom wrote" in done.stderr, theirs.read_text()) == (2, True, '{"mine": 1}')


def test_no_output_replaces_an_input_under_any_name(tmp_path):
    data = shutil.copy(ROOT / "examples" / "alpaca.json", tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    job = ["plan", "--model", ROOT / "examples" / "tiny-model", "--gpu", "t4", "--data", data]
    assert run(*job, "--out", tmp_path / "plan.json").returncode == 0
    before = {file: file.read_bytes() for file in tmp_path.glob("*.json")}
    for more, cause in [
        (["--out", tmp_path / "link" / "alpaca.json"], "one of the command's inputs"),
        (["--plan", tmp_path / "plan.json", "--out", tmp_path / "plan.json"], "one of the command's inputs"),
        (["--out", tmp_path / "new.json", "--trace", tmp_path / "link" / "new.json"], "the same file as --out"),
    ]:
        done = run(*job, *more)
        assert (done.returncode, cause in done.stderr) == (2, True)
    assert {file: file.read_bytes() for file in tmp_path.glob("*.json")} == before
