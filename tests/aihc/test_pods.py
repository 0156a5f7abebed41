"""The provider with pods that really run."""

import json
import os
import re
import signal
import sys
import venv
from importlib.util import find_spec

import pytest

from aihc.command_line import configure
from aihc.stand_in import SECRET_KEY
from aihc.stand_in_bos import BUCKET
from support.project import BIN, ROOT, find_python, wait_for
from support.watching import SLOW_ON_RANK_1, verdict

AWKWARD = [
    "a b",
    'it\'s "so"',
    "$(HOME) $(touch pwned) `id`",
    "$$ $$$ $",
    "two\nlines\n",
    "训练",
    "",
    "--on",
    "\\*",
]


@pytest.fixture
def uploading(project, cloud, image, cli):
    def set_up(**more):
        mount = str(project.base / "mount")
        configure(
            project,
            cloud,
            **{"image": "bare:1", "code": f"bos://{BUCKET}/runs", "bucket_mount": mount, **more},
        )

    set_up()
    return set_up


def python_with_torch(project):
    venv.create(with_torch := project.base / "with-torch", symlinks=True)
    packages = next(with_torch.glob("lib/*/site-packages"))
    (packages / "torch.pth").write_text(os.path.dirname(os.path.dirname(find_spec("torch").origin)))
    return str(with_torch / "bin/python")


@pytest.mark.slow
def test_two_pods_train_and_are_profiled(project, cloud, image, uploading):
    uploading(python=python_with_torch(project), poll=0.05)
    project.write("train.py", (ROOT / "examples/train_ddp.py").read_text())
    result = project.run(
        "--on", "aihc", "--nnodes", 2, "--profile", "--profile-steps", "2-3", "train.py", "--epochs", 1
    )
    assert result.code == 0, result
    accuracies = re.findall(r"rank \d of 2 on \S+: accuracy ([\d.]+)%", result.out)
    assert accuracies == [accuracies[0]] * 2
    assert float(accuracies[0]) > 80
    folder = project.show()["folder"]
    assert sorted(name for name in os.listdir(f"{folder}/profile") if "trace" in name) == [
        f"rank{rank}.pt.trace.json.gz" for rank in range(2)
    ]
    assert os.listdir(f"{folder}/glaunch_analysis")
    assert cloud.buckets.keys == []


def test_the_job_arrives_unchanged_and_its_files_come_back(project, cloud, image, uploading, cli):
    image["HF_HOME"] = "/cache"
    uploading(setup="export FROM_SETUP=\"$(echo $#)\"; echo 'set up'")
    project.write(".gitignore", "ignored.txt")
    project.write("ignored.txt")
    project.write("notes.txt", "old")
    project.script("""
        import glaunch
        info = glaunch.worker_info()
        names = ("TEXT", "FROM_SETUP", "HF_HOME", "WORLD_SIZE", "GLAUNCH_NODE_SPEC", "BCE_SECRET_ACCESS_KEY")
        print(json.dumps([RANK, sys.argv[1:], list(map(os.environ.get, names)), info.coords["tp"]]))
        print(os.path.exists("ignored.txt"), file=sys.stderr, end="")
        os.makedirs("out", exist_ok=True)
        for name, text in (("out/model.pt", "same"), ("out/node", os.environ["GROUP_RANK"]), ("big", "x" * 999)):
            with open(name, "w") as file: file.write(text)
        with open("notes.txt", "w") as file: file.write("theirs")
    """)
    cloud.before["CreateJob"].append(lambda request: (project.path / "notes.txt").write_text("own") and None)
    flags = (
        "--nnodes",
        2,
        "--nproc-per-node",
        2,
        "--tp",
        2,
        "--env",
        f"TEXT={''.join(AWKWARD)}",
        "--fetch-size",
        100,
    )
    result = cli("--on", "aihc", *flags, "train.py", *AWKWARD)
    assert result.code == 0, result
    variables = ["".join(AWKWARD), "0", "/cache", "4", None, None]
    assert list(map(json.loads, result.lines)) == [[rank, AWKWARD, variables, rank % 2] for rank in range(4)]
    assert (result.err.count("False\n"), result.err.count(": set up\n")) == (4, 2)
    assert "start.py train.py 'a b' " in cloud.jobs[0].body["command"]

    run = cli("show", "last", "--json").json["id"]
    expected = {"out/model.pt": "same", "out/node": "0", "out/node.node1": "1", "notes.txt": "own"}
    expected[f"notes.txt.{run}"] = "theirs"
    assert {name: (project.path / name).read_text() for name in expected} == expected
    assert "1 file stayed behind, for --fetch-size: big." in result.err
    assert cli("fetch", "last", "big", "--json").json["fetched"]["files"] == ["big"]
    assert (cloud.buckets.keys, sorted(os.listdir(project.path / "out"))) == (
        [],
        ["model.pt", "node", "node.node1"],
    )

    cloud.close()
    assert json.loads(cli("logs", "last", "--rank", 3).out)[0] == 3
    stored = b"".join(path.read_bytes() for path in project.state.rglob("*") if path.is_file())
    sent = b"".join(request.body for request in cloud.received)
    assert SECRET_KEY.encode() not in stored + sent + result.stdout + result.stderr


def test_links_folders_and_files_above_the_code_come_back(project, cloud, uploading, cli):
    (project.path / "checkpoints").mkdir()
    project.script("""
        for path in ("checkpoints/1.pt", "../final.pt"): open(path, "w").write("x")
        os.symlink(os.path.abspath("checkpoints"), "latest"); os.mkdir("empty")
    """)
    assert cli("--on", "aihc", "train.py").code == 0
    assert project.has("latest/1.pt", "../final.pt", "empty")
    assert (os.readlink(project.path / "latest"), cloud.buckets.keys) == ("checkpoints", [])


def test_code_on_a_data_source_fails_with_its_own_exit_code(project, cloud, image, cli):
    mount = project.base / "pfs"
    source = {"type": "hostpath", "source_path": str(project.path), "mount_path": str(mount)}
    settings = {"code": f"{mount}/src", "datasources": [source], "records": f"{mount}/records"}
    configure(project, cloud, image="bare:1", runtime="image", python=sys.executable, **settings)
    project.script("print('try', ATTEMPT, flush=True); sys.exit(7) if RANK else linger()", "src/train.py")
    result = cli("--on", "aihc", "--nnodes", 2, "--max-restarts", 1, "train.py")
    assert result.code == 7, result
    assert [result.err.count(text) for text in ("Restarting", "glaunch: error: rank 1")] == [1, 1], result
    shown = cli("show", "last", "--json").json
    assert (shown["status"], shown["failure"]["rank"], shown["failure"]["exit_code"]) == ("failed", 1, 7)
    assert cli("logs", "last", "--rank", 1).out == "try 0\ntry 1\n"
    assert cli("logs", "last", "--rank", 1, "--attempt", 1).out == "try 1\n"
    assert project.has(f"records/{cloud.jobs[0].name}/nodes/1/run.json")
    assert cloud.sent("PUT") == []


@pytest.mark.parametrize("runtime", ["shipped", "image"])
def test_code_in_the_image_meets_its_time_limit(project, cloud, image, cli, uploading, runtime):
    if runtime == "image":
        image["PATH"] = f"{BIN}:{image['PATH']}"
    bucket = f"bos://{BUCKET}" if runtime == "shipped" else None
    uploading(code="image", workdir=str(project.base / "app"), runtime=runtime, bucket=bucket)
    project.script("linger()", "../app/train.py")
    project.write("glaunch.toml", 'script = "train.py"\n' + (project.path / "glaunch.toml").read_text())
    result = cli("--on", "aihc", "--time-limit", 0.2)
    assert (result.code, cli("show", "last", "--json").json["status"]) == (124, "timed-out"), result
    assert (len(cloud.sent("CreateJob")[0].body) < 5000, cloud.buckets.keys) == (True, [])


def test_ctrl_c_stops_the_job_and_keeps_its_checkpoint(project, cloud, uploading):
    uploading(poll=0.02)
    project.script("""
        signal.signal(signal.SIGTERM, lambda *_: (mark("checkpoint"), print("saved"), sys.exit()))
        print("training", flush=True)
        linger()
    """)
    process = project.start("--on", "aihc", "train.py")
    assert process.stdout.readline() == b"training\n"
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    assert (result.code, result.out, cloud.jobs[0].status) == (130, "saved\n", "ManualTermination"), result
    assert f"stopping AIHC job {cloud.jobs[0].id}" in result.err
    assert project.has("checkpoint")


def test_a_preempted_job_finds_its_checkpoint_and_loses_no_file(project, cloud, uploading, cli):
    project.script("""
        if os.path.exists("checkpoint"):
            mark("resumed")
        else:
            mark("checkpoint"); print("training", flush=True); linger()
    """)
    run = cli("--on", "aihc", "--detach", "train.py").out.strip()
    wait_for(lambda: cli("logs", run).out == "training\n")
    cloud.jobs[0].preempt()
    wait_for(lambda: cloud.jobs[0].finished)
    assert sorted(cli("fetch", run, "--json").json["fetched"]["files"]) == ["checkpoint", "resumed"]
    assert cloud.buckets.keys == []


def test_a_kill_while_a_large_file_is_saved_costs_only_that_file(project, cloud, uploading, cli):
    project.script("""
        open("metrics.json", "w").write("{}"); open("large.pt", "w").write("x" * 5_000_000)
        print("training", flush=True); linger()
    """)
    run = cli("--on", "aihc", "--detach", "train.py").out.strip()
    wait_for(lambda: cli("logs", run).out == "training\n")
    # A pipe that no one reads stands for a copy that outlasts the grace period.
    saved = cloud.buckets.folder / BUCKET / "runs" / cloud.jobs[0].name / "node-0"
    (saved / "start-0/code").mkdir(parents=True)
    os.mkfifo(saved / "start-0/code/large.pt")
    cloud.jobs[0].stop()
    wait_for(lambda: (saved / "files.0.json").exists() and (saved / "files.0.json").stat().st_size)
    cloud.jobs[0].stop(grace=0)
    wait_for(lambda: cloud.jobs[0].finished)
    result = cli("fetch", run, "*")
    assert (project.has("metrics.json"), project.has("large.pt")) == (True, False)
    assert "Node 0 ended before it had saved all its files" in result.out


def test_a_pod_that_is_killed_gives_the_code_in_its_events(project, uploading, cli):
    uploading(setup="kill -KILL $$")
    project.script()
    result = cli("--on", "aihc", "train.py")
    assert (result.code, "a pod exited with code 137" in result.err) == (137, True), result


def test_a_detached_run_is_followed_and_fetched_later(project, cloud, uploading, cli):
    project.script(
        f"print('training', flush=True); await_mark('{project.base}/go'); mark('model'); sys.exit(3)"
    )
    run = cli("--on", "aihc", "--detach", "train.py").out.strip()
    wait_for(lambda: cli("logs", run).out == "training\n")
    assert cli("runs", "--json").json["runs"][0]["status"] == "running"
    assert cli("fetch", run).is_one_message(2, "has not ended")
    project.write("../go")
    assert cli("logs", "-f", run).out == "training\n"
    assert cli("show", run, "--json").json["exit_code"] == 3
    assert cli("fetch", run, "--json").json["fetched"]["files"] == ["model"]
    assert cloud.buckets.keys == []


@pytest.mark.parametrize(
    ("key", "value", "code", "said"),
    [
        ("workdir", "/no/such/folder", 125, "this node has no folder /no/such/folder"),
        ("workdir", "/", 127, "the script train.py does not exist"),
        ("python", "python0", 127, "python0: not found"),
        ("setup", "echo no conda; false", 1, "no conda"),
        ("python", "3.8", 125, "too old"),
    ],
)
def test_a_pod_that_cannot_start_says_why(uploading, cli, key, value, code, said):
    uploading(
        code="image", bucket=f"bos://{BUCKET}", **{key: str(find_python(value)) if value == "3.8" else value}
    )
    result = cli("--on", "aihc", "train.py")
    assert (result.code, said in result.err) == (code, True), result


@pytest.mark.slow
def test_the_verdict_of_a_running_job_comes_through_the_pods_log(project, cloud, image, uploading):
    uploading(python=python_with_torch(project), poll=0.05)
    run = project.run(
        "--on", "aihc", "--nnodes", 2, "--detach", project.script(SLOW_ON_RANK_1), 3000
    ).out.strip()
    wait_for(
        lambda: verdict(project.run("top", run, "--json").json) == [("slow_rank", [1], "input", "decode")]
    )
    assert project.run("stop", run).code == 0
