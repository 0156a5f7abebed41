"""glaunch as users get it: installed outside the checkout, without torch, on each supported Python."""

import shutil
import subprocess
import sys

import pytest

from support.project import ROOT, find_python
from synthetic import write_kineto


def pip(*words):
    result = subprocess.run([sys.executable, "-m", "pip", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def install(project, python, *requirements):
    venv = project.base / "venv"
    subprocess.run([python, "-m", "venv", "--without-pip", venv], check=True)
    pip("--python", venv / "bin/python", "install", "-c", ROOT / "requirements.lock", *requirements)
    return venv / "bin"


def assert_it_works(project, folder):
    project.write("launcher.py", "NAME = 'own launcher'")
    project.write("plugins.py", "NAME = 'own plugins'")
    project.write("glaunch.toml", "nproc-per-node = 2")
    script = project.script("""
        import importlib.util, launcher, plugins
        print(launcher.NAME, plugins.NAME, importlib.util.find_spec("torch"), sys.prefix)
    """)
    expected = [f"own launcher own plugins None {folder.parent}"] * 2
    for program in ([folder / "glaunch"], [folder / "python", "-m", "glaunch"]):
        result = project.run(script, program=program)
        assert (result.code, result.lines, result.err) == (0, expected, "")
    call = "import glaunch; assert glaunch.launch('train.py').ok"
    assert project.run("-c", call, program=[folder / "python"]).lines == expected
    for command in ("runs", "show", "logs", "host", "config", "plugins"):
        assert project.run(command, program=[folder / "glaunch"]).code == 0
    write_kineto(project.path / "traces", 2, late={1: 20_000})
    assert project.run("analyze", "traces", program=[folder / "glaunch"]).out.startswith("rank 1 arrives")
    plan = project.plan("--tp", 2, "--set", "numa.memory=none", script, program=[folder / "glaunch"])
    assert (plan["workers"][1]["coords"]["tp"], plan["workers"][1]["memory"]) == (1, None)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_the_wheel(project, wheel, version):
    assert_it_works(project, install(project, find_python(version), wheel))


def test_a_git_url_and_a_plugin_installed_with_pip(project):
    repository = project.base / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
        subprocess.run([*git, *words], check=True)
    plugin = repository / "examples/rank-cache"
    folder = install(project, sys.executable, f"git+file://{repository}", plugin)
    assert_it_works(project, folder)
    plan = project.plan("--set", "rank-cache.root=/scratch", "train.py", program=[folder / "glaunch"])
    assert plan["workers"][1]["env"]["TRITON_CACHE_DIR"] == "/scratch/1"


def test_workers_can_run_on_python_3_8(project):
    script = project.script("print(sys.version_info[:2])")
    for flags in ([], ["--run-path"]):
        assert project.run("--python", find_python("3.8"), *flags, script).out == "(3, 8)\n"
    assert project.run("--python", find_python("3.8"), "-m", "trian").is_one_message(127, "no module")
