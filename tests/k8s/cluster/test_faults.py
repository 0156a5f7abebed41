"""Clients, links, pods, nodes and the API server go away."""

import hashlib
import re
import time

import pytest

from support.kubernetes import GPUS
from support.project import DEADLINE, wait_for

PVC = ("--set", "k8s.pvc=data")
SHORT_LEASE = ("--set", "k8s.lease=6")
ANSWER_IS_LOST = "subprocess.run(real, stdout=subprocess.DEVNULL)"
RESUMED = [f"resumed {rank} from ['begun', 'saved']" for rank in range(2)]
UNPACKS_UNTIL_SIGTERM = """
    def pause(event, about):
        if event == "import" and about[0] == "tarfile" and not os.path.exists("/glaunch/volume/paused"):
            open("/glaunch/volume/paused", "w").close()
            while not signal.sigpending(): time.sleep(0.1)
    sys.addaudithook(pause)
"""


def resumptions(text):
    return sorted(re.findall("resumed .*", text))


@pytest.mark.parametrize(
    ("word", "code"),
    [("metadata.uid", ANSWER_IS_LOST), ("validate=false", ""), ("--stdin", "")],
    ids=["after the job", "before the secrets", "before the workers"],
)
def test_a_client_that_is_killed_before_the_start_leaves_nothing(project, namespace, counter, word, code):
    project.wrap_kubectl(word, f"{code}\nstall()")
    job = project.watch(counter)
    project.await_marks("stalled")
    job.kill()
    wait_for(lambda: not project.processes())
    assert (namespace.leftovers(), project.show()["status"]) == ([], "stopped")


def test_a_client_that_is_killed_ends_its_job_and_loses_no_checkpoint(project, namespace, counter):
    job = project.watch("--nnodes", 2, counter)
    job.await_text("working", 2)
    job.kill()
    wait_for(lambda: not project.processes())
    assert [(project.path / f"ckpt/rank{rank}").read_text() for rank in range(2)] == ["begun saved "] * 2
    assert (namespace.leftovers(), project.show()["status"]) == ([], "stopped")


def test_a_client_that_is_killed_while_it_fetches_loses_nothing(project):
    project.wrap_kubectl("--stdin", "pass_on(5_000_000); stall()")
    job = project.watch(project.script("open('big.bin', 'wb').write(bytes(20 << 20))"))
    project.await_marks("stalled")
    job.kill()
    wait_for(lambda: not project.processes())
    assert ((project.path / "big.bin").stat().st_size, project.show()["status"]) == (20 << 20, "succeeded")


@pytest.mark.parametrize("gpus", [1, GPUS + 1], ids=["running", "pending"])
def test_a_job_ends_when_the_clients_machine_vanishes(project, namespace, counter, gpus):
    namespace.claim()
    job = project.watch(*PVC, *SHORT_LEASE, "--set", f"k8s.gpus={gpus}", counter)
    job.await_text("working" if gpus == 1 else "Insufficient")
    project.vanish()
    namespace.kubectl("wait", "--for=condition=Failed", "--timeout=40s", "jobs", "--all")
    if gpus == 1:
        assert project.run("fetch").code == 0
        assert (project.path / "ckpt/rank0").read_text() == "begun saved "
        assert "no glaunch has followed this job" in project.run("logs").err
    else:
        namespace.assert_empty(60)
    assert project.show()["status"] == "stopped"


def test_a_lost_answer_to_create_makes_one_job(project):
    project.wrap_kubectl("create", ANSWER_IS_LOST + "; sys.exit('error: unexpected EOF')")
    result = project.run(project.script("print('ran')"))
    assert (result.code, result.out, "Looking for a job named" in result.err) == (0, "ran\n", True), result


def test_links_that_are_cut_again_and_again_lose_and_repeat_nothing(project):
    # Each is cut after 3 MB, and says that all is well.
    project.wrap_kubectl("--stdin", "pass_on(3_000_000)", once=False)
    project.script("""
        import hashlib
        for number in range(100_000):
            print(number, "x" * 90)
        open("big.bin", "wb").write(data := os.urandom(10 << 20))
        print(hashlib.sha256(data).hexdigest())
    """)
    result = project.run("train.py")
    *lines, digest = result.out.splitlines()
    assert (result.code, lines == [f"{number} {'x' * 90}" for number in range(100_000)]) == (0, True), result
    assert hashlib.sha256((project.path / "big.bin").read_bytes()).hexdigest() == digest
    assert (project.base / "calls").read_text().count("\n") > 5


@pytest.mark.parametrize(("index", "volume"), [(0, PVC), (1, PVC), (0, ()), (1, ())])
def test_an_evicted_pod_is_replaced_and_the_job_resumes(project, namespace, counter, index, volume):
    namespace.claim()
    job = project.watch("--nnodes", 2, *volume, counter)
    job.await_text("working", 2)
    namespace.evict(namespace.pod(index))
    assert (job.wait(DEADLINE), resumptions(job.said())) == (0, RESUMED), job.said()
    assert job.said().count("working") == 2
    assert [(project.path / f"ckpt/rank{rank}").read_text() for rank in range(2)] == ["begun saved "] * 2
    assert (len(project.show()["attempts"]), resumptions(project.run("logs").out)) == (2, RESUMED)


def slow_start(project, namespace, code):
    """Flags with which a pod's first process runs `code` as Python starts."""
    hook = f"import os, signal, sys, time\nif os.getpid() == 1: {code}"
    namespace.create("v1", "ConfigMap", "hook", data={"sitecustomize.py": hook})
    project.write("pod.yaml", "containers: [{env: [{name: PYTHONPATH, value: /etc/hook}]}]")
    return "--set=k8s.volumes=configmap/hook=/etc/hook", "--set=k8s.pod_template=pod.yaml"


def test_a_pod_that_is_evicted_before_python_has_started_leaves_soon(project, namespace, counter):
    job = project.watch(*slow_start(project, namespace, "time.sleep(4)"), counter)
    wait_for(lambda: [pod for pod in namespace.items("pods") if pod["status"]["phase"] == "Running"])
    namespace.evict(pod := namespace.pod(0))
    namespace.kubectl("wait", "--for=delete", "--timeout=25s", f"pod/{pod}")
    job.terminate()
    assert job.wait(DEADLINE) == 143, job.said()


def test_a_job_that_fails_as_its_pod_starts_leaves_no_pod(project, namespace, counter):
    namespace.create("v1", "ResourceQuota", "one", spec={"hard": {"pods": "1"}})
    namespace.kubectl("wait", "--for=jsonpath={.status.used}", "quota/one")
    wait = "real[:real.index('delete')] + ['wait', '--for=condition=Ready', 'pods', '--all']"
    project.wrap_kubectl("delete job", f"subprocess.run({wait}); os.execv(real[0], real)")
    result = project.run("--nnodes", 2, *slow_start(project, namespace, "time.sleep(4)"), counter)
    assert (result.code, "could not fit" in result.err) == (125, True), result
    namespace.assert_empty()


def test_a_detached_pod_that_is_evicted_while_it_unpacks_starts_no_worker(project, namespace):
    volume = namespace.claim()
    flags = slow_start(project, namespace, UNPACKS_UNTIL_SIGTERM)
    assert project.run("--detach", *PVC, *flags, project.script("print('ran')")).code == 0
    wait_for((volume / "paused").exists)
    namespace.evict(pod := namespace.pod(0))
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=60s", "jobs", "--all")
    assert namespace.pod(0) != pod
    assert (project.run("logs").out, len(project.show()["attempts"])) == ("ran\n", 1)


def test_a_preempted_detached_job_resumes_alone(project, namespace, counter):
    namespace.claim()
    namespace.create("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=1000)
    words = ("--nnodes", 2, "--nproc-per-node", 1, "--set", f"k8s.gpus={GPUS}")
    assert project.run("--detach", *PVC, *words, counter).code == 0
    wait_for(lambda: project.run("logs").out.count("working") == 2)
    namespace.occupy("urgent", 1, priorityClassName="urgent")
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=60s", "pod/urgent")
    assert project.show()["status"] == "pending"
    namespace.kubectl("delete", "pod/urgent", "--grace-period=1")
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=60s", "jobs", "--all")
    assert (resumptions(project.run("logs").out), project.show()["status"]) == (RESUMED, "succeeded")


@pytest.mark.parametrize("is_admitted_again", [True, False])
def test_a_job_that_its_queue_suspends_keeps_its_files(project, namespace, counter, is_admitted_again):
    job = project.watch("--nnodes", 2, counter)
    job.await_text("working", 2)
    name = namespace.kubectl("get", "jobs", "--output=name").strip()
    namespace.kubectl("patch", name, '--patch={"spec":{"suspend":true}}')
    wait_for(lambda: not namespace.items("pods"))
    job.await_text("it is suspended")
    if is_admitted_again:
        namespace.kubectl("patch", name, '--patch={"spec":{"suspend":false}}')
        assert (job.wait(DEADLINE), resumptions(job.said())) == (0, RESUMED), job.said()
    else:
        job.terminate()
        assert job.wait(DEADLINE) == 143, job.said()
    assert [(project.path / f"ckpt/rank{rank}").read_text() for rank in range(2)] == ["begun saved "] * 2


def test_a_job_that_someone_deletes_still_brings_its_checkpoint_home(project, namespace, counter):
    job = project.watch(counter)
    job.await_text("working")
    namespace.kubectl("delete", "jobs", "--all")
    assert (job.wait(DEADLINE), "was deleted" in job.said()) == (143, True), job.said()
    assert (project.path / "ckpt/rank0").read_text() == "begun saved "


def test_an_outage_of_the_api_server_longer_than_the_lease_ends_nothing(project, namespace, cluster):
    project.script("""
        for number in range(300):
            print("line", number, flush=True)
            time.sleep(0.1)
    """)
    job = project.watch("--set", "k8s.lease=10", "train.py")
    job.await_text("line 10")
    cluster.kill("api")
    time.sleep(12)
    cluster.start("api")
    assert job.wait(DEADLINE) == 0, job.said()
    assert [line for line in job.said().splitlines() if line.startswith("line")] == [
        f"line {n}" for n in range(300)
    ]
    # The cluster's garbage collector backs off during an outage.
    namespace.assert_empty(seconds=90)


@pytest.mark.parametrize("restarts", [1, 0])
def test_a_lost_node_costs_a_restart(project, namespace, cluster, counter, restarts):
    namespace.claim()
    one_on_each_node = ("--nnodes", 2, "--nproc-per-node", 1, "--set", f"k8s.gpus={GPUS}")
    job = project.watch(*one_on_each_node, *PVC, "--max-restarts", restarts, counter)
    job.await_text("working", 2)
    lost = namespace.pod(1 - restarts)
    number = namespace.kubectl("get", "pod", lost, "--output=jsonpath={.spec.nodeName}")[-1]
    cluster.kill(number)
    try:
        namespace.kubectl("wait", "--for=delete", "--timeout=120s", f"pod/{lost}")
    finally:
        cluster.start(number)
    code = job.wait(DEADLINE)
    assert f"lost node {1 - restarts}" in job.said()
    assert (code, len(resumptions(job.said()))) == ((0, 2) if restarts else (125, 0)), job.said()
