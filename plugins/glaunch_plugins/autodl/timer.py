"""The timer by which an instance powers itself off, and the shell commands that steer it.

It keeps its times as the dates of empty files, which change atomically and on a full disk too:

    until   power off after this, unless a job is running
    limit   power off after this, whatever is running
    job     locked while a job runs
    run     the id of the run whose results are on this disk
"""

import base64
import math

FOLDER = "/root/.glaunch-autodl"
JOB_LOCK = f"{FOLDER}/job"
RUN_MARK = f"{FOLDER}/run"

# AutoDL's shutdown is a script without a #! line. It takes no arguments and acts at once.
_SCRIPT = """\
mkdir -p {folder};cd {folder};exec 9>lock;flock -w1 9||exit
rm -f limit;touch -d +{seconds}sec until
while sleep 1;do touch now;flock -snE7 job true
[ $? = 7 -o until -nt now ]&&! [ -e limit -a now -nt limit ]||bash /usr/bin/shutdown
done
"""

# The lock comes first: a job takes it after it has left its mark.
INSPECT = f"""\
flock -snE7 {JOB_LOCK} true 2>/dev/null; echo "lock=$?"
if [ -e {RUN_MARK} ]; then echo "run=$(cat {RUN_MARK})"; fi
"""


def start_command(seconds: float) -> str:
    """Short and without quotes, since it is not known how AutoDL hands it to a shell."""
    script = base64.b64encode(_SCRIPT.format(folder=FOLDER, seconds=math.ceil(seconds)).encode()).decode()
    return f"echo {script} | base64 -d | setsid -f bash >/dev/null 2>&1"


def renew_command(seconds: float) -> str:
    """Set the timer anew, and start it if the boot did not. It fails if no timer runs afterwards."""
    return f"""\
mkdir -p {FOLDER} && cd {FOLDER} || exit
if flock -sn lock true; then {start_command(seconds)}; fi
for _ in $(seq 100); do
    flock -snE7 lock true
    if [ $? = 7 ]; then exec touch -d +{math.ceil(seconds)}sec until; fi
    sleep 0.1
done
echo "its shutdown timer does not start" >&2
exit 1
"""


def limit_command(seconds: float | None) -> str:
    if seconds is None:
        return f"rm -f {FOLDER}/limit"
    return f"touch -d +{math.ceil(seconds)}sec {FOLDER}/limit"
