import json
import os
import sys

import pytest

from support.project import ROOT, find_python

DECORATED = """
    import json, os, threading
    import glaunch

    go = threading.Event()
    early = threading.Thread(target=go.wait)
    early.start()

    @glaunch.bind_cpu
    def main(answer):
        "Its own docstring."
        return answer, sorted(os.sched_getaffinity(0)), sorted(os.sched_getaffinity(early.native_id))

    print(json.dumps([main(42), main(43), main.__doc__, os.environ["OMP_NUM_THREADS"]]))
    go.set()
"""


@pytest.fixture
def cpus():
    if len(usable := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    return usable[0], usable[-1]


def confined(cpus):
    return lambda: os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(
    "env",
    [
        {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
        {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
    ],
)
def test_the_decorator_binds_every_thread_first_and_returns_the_result(project, cpus, env):
    own = [cpus[1]]
    result = project.python(DECORATED, env=env, preexec_fn=confined(cpus))
    assert result.json == [[42, own, own], [43, own, own], "Its own docstring.", "1"]


def test_the_function_takes_ranks_and_can_be_called_again(project, cpus):
    code = "import glaunch; print([list(glaunch.bind_cpu(local_rank=r, local_world_size=2).cpus) for r in (1, 0)])"
    assert project.python(code, preexec_fn=confined(cpus)).json == [[cpus[1]], [cpus[0]]]


def test_a_worker_that_glaunch_has_bound_keeps_its_cpus(project, cpus):
    script = project.script("import glaunch; glaunch.bind_cpu(); print(sorted(os.sched_getaffinity(0)))")
    both = ",".join(map(str, cpus))
    result = project.run("--nproc-per-node", 2, "--set", f"numa.cpus={both}:{both}", script)
    assert list(map(json.loads, result.lines)) == [list(cpus)] * 2


def test_a_rank_without_a_size_is_refused(project):
    assert (
        "Set LOCAL_WORLD_SIZE"
        in project.python("import glaunch; glaunch.bind_cpu()", env={"LOCAL_RANK": "3"}).err
    )


@pytest.mark.parametrize("version", ["3.8", None])
def test_the_worker_side_needs_only_the_standard_library(project, cpus, version):
    project.install("glaunch", {"affinity.numa": "glaunch_plugins.numa"})
    project.write(
        "bare.py",
        """
        import glaunch, glaunch.host.numbering, glaunch.host.visibility
        info = glaunch.worker_info()
        print([list(glaunch.bind_cpu().cpus), info.coords["tp"], info.peer_address("b")[1]])
        """,
    )
    env = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TP_SIZE": "2"}
    env |= {"REMOTE_SERVER_PORT": "9000", "PYTHONPATH": f"{project.site}:{ROOT}/launcher:{ROOT}/plugins"}
    python = (find_python(version) if version else sys.executable, "-S", "-B")
    assert project.run("bare.py", program=python, env=env, preexec_fn=confined(cpus)).json == [
        [cpus[1]],
        1,
        9008,
    ]
