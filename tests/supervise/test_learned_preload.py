"""A job that may restart is restarted from a fork server, with no flag, and with a plain start's results."""

import gzip
import json
import textwrap

import pytest

REPORTING = """
    import random, torch
    {imports}
    random.seed(1), torch.manual_seed(1)
    torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    is_forked = b"_GLAUNCH_PROBE" not in open("/proc/self/environ", "rb").read()
    facts = [random.random(), torch.rand(1).item(), os.sched_getscheduler(0), os.environ.get("SEEN")]
    print(json.dumps([is_forked, facts]))
    assert ATTEMPT
"""


def attempts(project, *flags, before="", imports=""):
    script = project.script(before + textwrap.dedent(REPORTING.format(imports=imports)))
    result = project.run("--max-restarts", 1, *flags, script, env={"PYTHONPATH": "site-packages"})
    assert (result.code, "preload" in result.err) == (0, False), result
    (first_forked, first), (is_forked, second) = map(json.loads, result.out.splitlines())
    assert (first_forked, first) == (False, second)
    return is_forked


def test_a_restart_is_forked_unless_that_is_turned_off(project):
    assert attempts(project, before="os.environ['HF_HOME'] = 'here'\n")
    assert not attempts(project, "--preload", "none")


@pytest.mark.parametrize(
    "code", ["os.environ['SEEN'] = os.environ['TORCHELASTIC_RUN_ID'][:0] + 'x'", "random.random()"]
)
@pytest.mark.slow
def test_a_package_that_cannot_be_shared_is_left_to_the_worker(project, code):
    project.write("site-packages/odd.py", f"import os, random\n{code}")
    assert attempts(project, imports="random.seed(2); import odd; os.environ['SEEN'] = str(random.random())")


def test_a_variable_that_is_worked_out_before_torch_means_a_plain_start(project):
    project.write("settings.py", "import os; os.environ['SEEN'] = 'set'; open('ran', 'a').write('.')")
    assert not attempts(project, before="import settings\n")
    assert (project.path / "ran").read_text() == ".."


def test_a_failed_worker_that_leaves_quickly_finishes_its_files(project):
    script = project.script("""
        import atexit, gzip, torch
        if not ATTEMPT:
            plain, packed = open("plain", "w"), gzip.open("packed", "wt")
            plain.write("kept"), packed.write("kept"), atexit.register(mark, "handled")
            raise ValueError
    """)
    assert project.run("--max-restarts", 1, script).code == 0
    assert ((project.path / "plain").read_text(), project.has("handled")) == ("kept", True)
    assert gzip.decompress((project.path / "packed").read_bytes()) == b"kept"
