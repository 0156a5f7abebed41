"""A real training job that heals itself."""

from support.project import ROOT, wait_for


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
