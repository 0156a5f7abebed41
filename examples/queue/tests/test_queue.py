from glaunch.testing import ProviderConformance

pytest_plugins = ["glaunch.testing"]


class TestConformance(ProviderConformance):
    name = "queue"


def test_a_job_waits_until_the_one_before_has_ended(sandbox):
    first = sandbox.start("--on", "queue", "--no-python", "sh", "-c", "echo has it; exec sleep 600")
    sandbox.wait_for(first, "has it")
    second = sandbox.run("--on", "queue", "--detach", "--no-python", "echo", "its turn").stdout.strip()
    follower = sandbox.start("logs", "--follow", second)
    sandbox.wait_for(follower, "waiting for")
    assert sandbox.run("show", second, "--json").json()["status"] == "pending"
    first.terminate()
    assert sandbox.finish(follower).stdout == "its turn\n"
