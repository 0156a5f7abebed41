import os
import re
import shutil
import subprocess

import pytest


def rendered(project, report):
    """The page as a browser has it once its scripts have run."""
    if not (
        browser := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("needs Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    command = [browser, *(f"--{flag}" for flag in flags.split()), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={project.base}/browser",
        "--virtual-time-budget=20000",
    ]
    page = subprocess.run(
        [*command, "--dump-dom", (project.path / report).as_uri()],
        capture_output=True,
        text=True,
        timeout=200,
    )
    return re.sub(r"<script.*?</script>", "", page.stdout, flags=re.DOTALL)
