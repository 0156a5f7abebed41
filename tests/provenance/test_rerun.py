"""What a record holds of a run's making, and `glaunch rerun`."""

import os
import subprocess
from pathlib import Path

import pytest

TOKEN = "hf_" + "a1B2" * 9
TRAINING = """
    import helper
    print(helper.VALUE, open("data/set.txt").read(), sys.argv[1:], os.getenv("NCCL_ALGO"), os.environ["WORLD_SIZE"])
    os.makedirs("out", exist_ok=True)
    open("out/model", "w").write(str(time.time()))
"""


def git(project, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
    return subprocess.run(
        command, cwd=project.path, env=project.env, check=True, capture_output=True, text=True
    ).stdout


def tree(project):
    return {
        path: path.read_bytes()
        for path in project.path.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.parametrize("has_git", [True, False])
def test_it_runs_the_same_code_and_leaves_the_working_tree_alone(project, has_git):
    project.script(TRAINING)
    project.write("data/set.txt", "data")
    project.write("helper.py", "VALUE = 'committed'")
    project.write("glaunch.toml", "nproc-per-node = 2")
    if has_git:
        project.write(".gitignore", "data/\nout/\n__pycache__")
        git(project, "init", "--quiet")
        git(project, "add", ".")
        git(project, "commit", "--quiet", "--message", "first")
    project.write("helper.py", "from new import VALUE")
    project.write("new.py", "VALUE = 'uncommitted'")
    first = project.run("--name", "best", "train.py", "--lr", "1", env={"NCCL_ALGO": "Ring"})
    assert first.lines == ["uncommitted data ['--lr', '1'] Ring 2"] * 2

    project.write("helper.py", "VALUE = 'later'")
    project.write("glaunch.toml", "nproc-per-node = 3")
    (project.path / "new.py").unlink()
    if has_git:
        git(project, "commit", "--quiet", "--all", "--message", "second")
    before = tree(project)
    again = project.run("rerun", "best")
    assert (again.lines, "not as in" in again.err) == (first.lines, False), again
    assert Path(project.show()["cwd"], "out/model").exists()
    assert project.run("rerun", "last", "--nproc-per-node", 1, "--", "x").lines == [
        "uncommitted data ['--lr', '1', 'x'] Ring 1"
    ]
    assert tree(project) == before
    code = project.show("best")["provenance"]["code"]
    assert code["commit"] == (git(project, "rev-parse", "HEAD~").strip() if has_git else None)


def test_no_secret_is_recorded_and_rerun_says_what_it_lacks(project):
    project.script("import keys; show('HF_TOKEN')")
    project.write("keys.py", f"KEY = '{TOKEN}'")
    project.write("large.py", "#" * (2 << 20))
    assert project.run("--env", "HF_TOKEN", "train.py", env={"HF_TOKEN": TOKEN}).code == 0
    assert project.show()["provenance"]["packages"]["pytest"] == pytest.__version__
    assert not any(TOKEN.encode() in path.read_bytes() for path in project.state.rglob("*") if path.is_file())
    again = project.run("rerun", "last")
    assert (again.code, again.out) == (0, "-\n")
    for words in ("the secret HF_TOKEN is not set", "keys.py is today's", "large.py is today's"):
        assert words in again.err
    project.run("train.py", "--token", TOKEN)
    assert project.run("rerun", "last").is_one_message(2, "hold a secret")


def test_a_record_without_provenance_runs_its_command(project):
    project.run(project.script("show('WORLD_SIZE')"))
    os.unlink(Path(project.show()["folder"], "provenance.json"))
    again = project.run("rerun", "last", "--nproc-per-node", 2)
    assert (again.lines, "no record of its code" in again.err) == (["2", "2"], True)


def test_a_restart_gets_its_arguments_and_tells_of_edits(project):
    script = project.script("""
        print(*sys.argv[1:])
        if not ATTEMPT:
            await_mark(os.path.join(os.environ["GLAUNCH_INPUTS_DIR"].removesuffix("inputs"), "provenance.json"))
            open("train.py", "a").write("# edited")
            sys.exit(1)
    """)
    words = ("${run_id}/${restart_count}", "$${run_id}")
    result = project.run("--max-restarts", 1, "--restart-args", "--from=${run_id}", script, *words)
    run = project.show()["id"]
    assert result.out.splitlines() == [f"{run}/0 ${{run_id}}", f"{run}/1 ${{run_id}} --from={run}"]
    assert "the job runs edited code: train.py changed" in result.err
