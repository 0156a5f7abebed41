import json

import pytest

import faults
from glaunch.diagnosis.blame import blame
from support.project import BIN, ROOT, free_port, wait_for

TWO = ("--nproc-per-node", 2)
QUICK = ("--hang-timeout", 1.5)


@pytest.fixture
def without_py_spy(project):
    """As where ptrace is forbidden."""
    (project.path / project.write("bin/py-spy", "#!/bin/sh\necho 'Permission Denied' >&2; exit 1")).chmod(
        0o755
    )
    project.env["PATH"] = f"{project.path / 'bin'}:{project.env['PATH']}"


def test_the_hang_example_is_found_though_it_keeps_logging(project):
    result = project.run(
        "--nproc-per-node", 3, "--preload", "torch", "--hang-timeout", 3, ROOT / "examples/hang.py"
    )
    assert result.code == 124
    for part in (
        "waits for rank 1",
        "missing from all_reduce #6",
        "in load_shard",
        "Ranks 0,2: in all_reduce #6",
    ):
        assert part in result.err, result
    cause = project.show()["cause"]
    assert (cause["kind"], cause["ranks"], [group["ranks"] for group in cause["stacks"]]) == (
        "hang",
        [1],
        [[1], [0, 2]],
    )
    assert "distributed_c10d.py" in project.run("show").out


def test_a_silent_job_that_steps_is_healthy_and_holding_the_gil_is_not(project, without_py_spy):
    script = project.script("""
        import ctypes, threading, torch, torch.distributed as dist
        assert threading.active_count() == 1
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
        dist.init_process_group("gloo")
        for _ in range(40): optimizer.step(); time.sleep(0.1)
        mark(f"stepped{RANK}")
        def grip(): ctypes.PyDLL(None).system(b"exec sleep 600")
        if RANK == 1: grip()
        dist.barrier()
    """)
    result = project.run(*TWO, "--preload", "torch", "--hang-timeout", 3, script)
    cause = project.show()["cause"]
    assert project.has("stepped0", "stepped1")
    assert (result.code, cause["ranks"], cause["function"]) == (124, [1], "grip"), result
    assert "holds the GIL" in result.err


def test_heartbeats_and_pauses_keep_the_watch_quiet_and_a_hang_restarts(project):
    script = project.script("""
        import glaunch
        if ATTEMPT: sys.exit(print("again"))
        for _ in range(20): glaunch.heartbeat(); time.sleep(0.1)
        with glaunch.pause_hang_watch(): time.sleep(2.5)
        print("saved")
        while True: pass
    """)
    result = project.run(*QUICK, "--max-restarts", 1, script)
    assert (result.code, result.out) == (0, "saved\nagain\n"), result
    assert project.show()["attempts"][0]["cause"]["code"] == "while True: pass"


def test_a_rank_that_raises_and_never_gets_out_is_a_failure(project):
    script = project.script("""
        import glaunch
        class Stuck:
            def __del__(self, sleep=time.sleep): sleep(600)
        glaunch.heartbeat()
        stuck = Stuck()
        raise KeyError("first")
    """)
    result = project.run("--hang-timeout", 0.5, script)
    assert (result.code, project.show()["cause"]["exception"]["type"]) == (1, "KeyError"), result


@pytest.mark.parametrize("closed", [4, 1000], ids=["before its files are closed", "after"])
def test_a_slow_exit_is_no_hang(project, closed):
    script = project.script(f"""
        import glaunch
        class Slow:
            def __del__(self, close=os.closerange, sleep=time.sleep): close(3, {closed}); sleep(2)
        slow = Slow()
        glaunch.heartbeat()
    """)
    assert project.run("--hang-timeout", 1, script).code == 0


def test_start_up_has_its_own_grace_and_output_counts_until_the_first_progress(project):
    script = project.script("""
        time.sleep(1.5)
        for _ in range(25): print("loading"); time.sleep(0.1)
        mark("loaded"); linger()
    """)
    assert project.run("--hang-timeout", 1, "--startup-timeout", 3, script).code == 124
    assert project.has("loaded")


def test_one_nodes_progress_keeps_the_job_alive_and_a_stopped_rank_is_named(project, without_py_spy):
    script = project.script("""
        import glaunch
        glaunch.heartbeat()
        def freeze(): signal.raise_signal(signal.SIGSTOP); linger()
        if RANK == 1: freeze()
        for _ in range(30): glaunch.heartbeat(); time.sleep(0.1)
        mark("worked")
    """)
    where = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    results = [
        project.finish(p) for p in [project.start(*where, *QUICK, "--node-rank", n, script) for n in (0, 1)]
    ]
    assert project.has("worked")
    for result in results:
        assert (result.code, "waits for rank 1" in result.err, "stopped" in result.err) == (
            124,
            True,
            True,
        ), result
    assert "freeze" in json.dumps(project.show()["cause"]["stacks"])


@pytest.mark.parametrize("by", ["py-spy", "a signal"])
def test_stacks_shows_a_live_job_on_all_nodes_and_does_no_harm(project, request, by):
    if by == "py-spy":
        assert (BIN / "py-spy").exists()
    else:
        request.getfixturevalue("without_py_spy")
    script = project.script("""
        def usual(): ready(); await_mark("go")
        def odd(): ready(); await_mark("go")
        odd() if RANK == 2 else usual()
    """)
    where = (
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
        *["--no-probe"] * (by == "py-spy"),
    )
    nodes = [project.start(*where, *TWO, "--node-rank", n, "--name", f"n{n}", script) for n in (0, 1)]
    project.await_ready(4)
    wait_for(lambda: project.show("n1")["attempts"])
    groups = project.run("stacks", "n1", "--json").json["stacks"]
    ranks = {
        name: [rank for g in groups if g["frames"][1][2] == name for rank in g["ranks"]]
        for name in ("odd", "usual")
    }
    assert (ranks["odd"], sorted(ranks["usual"])) == ([2], [0, 1, 3])
    assert "Rank 2: at train.py" in project.run("stacks", "n0").out
    project.write("go")
    assert [(result.code, result.err) for result in map(project.finish, nodes)] == [(0, "")] * 2
    assert project.run("stacks").is_one_message(2, "not running")


def test_stacks_of_many_megabytes_do_not_end_the_job(project, without_py_spy):
    script = project.script("""
        name = "f" * 499
        exec(compile(f"def {name}(n): {name}(n - 1) if n else (ready(), linger())", "d" * 499, "exec"))
        globals()[name](95)
    """)
    where = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    nodes = [
        project.start(*where, "--nproc-per-node", count, "--node-rank", n, "--name", f"n{n}", script)
        for n, count in enumerate((1, 80))
    ]
    project.await_ready(81)
    wait_for(lambda: project.show("n1")["attempts"])
    answer = project.run("stacks", "n1", "--json")
    assert [worker["rank"] for worker in answer.json["workers"]] == list(range(81))
    assert len(answer.out) > 4 << 20
    assert [node.poll() for node in nodes] == [None, None]


def picture(rank, issued, pending=None, **more):
    call = pending and {
        "group": pending[0],
        "number": issued[pending[0]],
        "name": pending[1],
        "is_p2p": False,
    }
    blank = {"state": "running", "frames": [["train.py", 1, "f"]], "at": None, "steps": 0, "handling": None}
    return {**blank, "rank": rank, "issued": issued, "pending": call, **more}


def test_a_wait_is_followed_through_groups_to_the_rank_that_waits_for_no_one():
    pictures = [
        picture(0, {"0": 5}, ("0", "all_reduce")),
        picture(1, {"0": 4, "1": 9}, ("1", "all_gather")),
        picture(2, {"0": 4, "1": 8}),
    ]
    assert blame(pictures).ranks == [2]


def test_of_two_ranks_in_different_collectives_the_one_that_got_further_is_named():
    pictures = [
        picture(0, {"0": 5}, ("0", "broadcast"), steps=6),
        picture(1, {"0": 5}, ("0", "all_reduce"), steps=5),
    ]
    assert blame(pictures)[::2] == ([0], True)


def test_no_one_is_blamed_when_all_are_in_the_same_collective():
    assert blame([picture(rank, {"0": 5}, ("0", "all_reduce")) for rank in range(3)]).ranks == []


@pytest.mark.parametrize("seed", [1, 2, 4, 13])
def test_a_slice_of_the_fault_campaign(tmp_path, seed):
    assert faults.verdict(faults.case(seed)._replace(preloads=True), tmp_path) == "right"
