"""A real training job that heals itself."""

from contextlib import closing

import pytest

from support.hosts import Hosts, lacking
from support.project import GLAUNCH, ROOT, wait_for

pytestmark = pytest.mark.slow


def test_a_job_survives_a_dead_a_crashing_and_a_slow_node_with_the_same_weights(project, start_nodes):
    def step():
        return int((project.path / "steps.log").read_text().split()[-1]) if project.has("steps.log") else -1

    def log_of(node):
        return "".join(path.read_text() for path in project.base.glob(f"state{node}/runs/*/events.jsonl"))

    job = (ROOT / "benchmarks/healing_job.py", 200)
    homes = {"env": lambda node: {"GLAUNCH_HOME": f"{project.state}{node}"}}
    nodes = start_nodes("--evict-slow", *job, 0.1, nodes=3, spares=2, **homes)
    wait_for(lambda: step() > 10)
    nodes.pop(0).kill()
    wait_for(lambda: "takes node rank 0" in log_of(3))
    project.write("crash-1")
    wait_for(lambda: "takes node rank 1" in log_of(3))
    nodes += start_nodes("--evict-slow", *job, 0.1, nodes=3, spares=2, only=[0], **homes)
    project.write("slow-2")
    wait_for(lambda: "has been slow" in log_of(3))
    results = [project.finish(node) for node in nodes]
    assert [result.code for result in results] == [0] * 5, results
    (project.path / "checkpoint.pt").unlink()
    undisturbed = project.run("--nproc-per-node", 3, "--preload", "torch,torch._dynamo", *job, 0)
    assert sorted(line for result in results for line in result.lines) == undisturbed.lines


def test_after_a_failure_with_no_culprit_the_pairs_find_the_bad_node(project):
    if why := lacking():
        pytest.skip(why)
    # Node b has lost its interface, and at first all ranks see nothing but a broken connection.
    script = project.script("""
        import torch, torch.distributed as dist
        if os.uname().nodename == "nodeb" or not ATTEMPT:
            raise RuntimeError("Connection closed by peer [10.77.0.9]:1")
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    shape = ("--nnodes", 3, "--spares", 1, "--master-addr", "nodea", "--max-restarts", 1)
    with closing(Hosts("abcd")) as hosts:
        nodes = [
            project.start(
                *shape,
                "--node-rank",
                n,
                script,
                program=hosts.on(x, GLAUNCH),
                env={"GLOO_SOCKET_IFNAME": "gone" if x == "b" else f"v{x}"},
            )
            for n, x in enumerate("abcd")
        ]
        results = list(map(project.finish, nodes))
    assert [result.code for result in results] == [0] * 4, results
    assert "from node 1 (nodeb): an all-reduce with its neighbours failed" in results[0].err
