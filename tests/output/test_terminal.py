import re
import subprocess
import termios
import time

import pytest

from support.terminal import Terminal

TWO = ("--nproc-per-node", 2)


def test_several_ranks_get_coloured_prefixes_and_keep_their_own_colours(project):
    script = project.script(
        "print(sys.stdout.isatty(), f'\\x1b[31mred{RANK}\\nstill{RANK}\\x1b[0m plain{RANK}')"
    )
    with Terminal(project, *TWO, script) as terminal:
        assert terminal.wait() == 0
        assert sorted(terminal.rows) == [
            row for r in (0, 1) for row in (f"[{r}] True red{r}", f"[{r}] still{r} plain{r}")
        ]
        assert len({terminal.colour_of("[0]"), terminal.colour_of("[1]"), "default"}) == 3
        assert [terminal.colour_of(word) for word in ("red1", "still1", "plain1")] == [
            "red",
            "red",
            "default",
        ]
    assert b"\r" not in project.run("logs").stdout


@pytest.mark.parametrize("env", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_colours_can_be_turned_off(project, env):
    with Terminal(project, *TWO, project.script("print('hello')"), env=env) as terminal:
        terminal.wait()
        assert (sorted(terminal.rows), terminal.colour_of("[0]")) == (["[0] hello", "[1] hello"], "default")


def test_one_rank_gets_a_terminal_and_no_prefix(project):
    with Terminal(project, project.script("print(os.get_terminal_size().columns)")) as terminal:
        terminal.wait()
        assert terminal.rows == ["80"]


def test_only_the_stream_that_is_a_terminal_gets_a_prefix(project):
    script = project.script("print(sys.stdout.isatty()); print(sys.stderr.isatty(), file=sys.stderr)")
    with Terminal(project, *TWO, script, stdout=subprocess.PIPE) as terminal:
        terminal.wait()
        assert sorted(terminal.rows) == ["[0] True", "[1] True"]
        assert terminal.process.stdout.read() == b"False\nFalse\n"


def test_slow_pieces_end_up_as_whole_lines(project):
    script = project.script("""
        for line in range(3):
            for piece in "abc":
                os.write(1, f"{piece}{RANK}中".encode() * 8)
                time.sleep(0.3 if line == RANK else 0.01)
            print()
    """)
    with Terminal(project, *TWO, script, columns=80) as terminal:
        terminal.wait()
        text = "".join(terminal.rows).replace(" ", "")
    lines = sorted(re.split(r"(?=\[\d\])", text)[1:])
    assert lines == [f"[{r}]" + "".join(f"{p}{r}中" * 8 for p in "abc") for r in (0, 1) for _ in range(3)]


def test_each_ranks_bar_has_its_own_row_below_the_scrolling_lines(project):
    script = project.script("""
        from tqdm import tqdm
        with tqdm(total=10, desc=f"bar{RANK}", mininterval=0) as bar:
            bar.update(5)
            await_mark("talk")
            if RANK == 1:
                tqdm.write("a line", file=sys.stderr)
            await_mark("go")
            bar.update(5)
    """)
    with Terminal(project, *TWO, script) as terminal:
        for rank in (0, 1):
            terminal.expect(f"[{rank}] bar{rank}:  50%")
        project.write("talk")
        terminal.expect("a line")
        terminal.expect("[1] bar1:  50%")
        assert terminal.rows[0] == "[1] a line"
        assert sorted(row[:14] for row in terminal.rows[1:]) == ["[0] bar0:  50%", "[1] bar1:  50%"]
        project.write("go")
        terminal.wait()
        assert sorted(row[:14] for row in terminal.rows) == ["[0] bar0: 100%", "[1] a line", "[1] bar1: 100%"]
        assert all(len(row) > 70 for row in terminal.rows[1:])


def test_nested_bars_of_one_rank_redraw_in_place(project):
    script = project.script("""
        from tqdm import trange
        for epoch in trange(3, desc="epochs", mininterval=0, disable=bool(RANK)):
            for step in trange(3, desc="steps", mininterval=0, leave=False, disable=bool(RANK)):
                time.sleep(0.03)
    """)
    with Terminal(project, *TWO, script) as terminal:
        terminal.wait()
        assert [row[:16] for row in terminal.rows if row != "[0]"] == ["[0] epochs: 100%"]


def test_workers_learn_the_new_window_size(project):
    script = project.script("""
        signal.signal(signal.SIGWINCH, lambda *_: sys.exit(print("now", os.get_terminal_size().columns)))
        print("at first", os.get_terminal_size().columns); ready(); linger()
    """)
    with Terminal(project, *TWO, script) as terminal:
        project.await_ready(2)
        terminal.resize(100)
        terminal.wait()
        assert {"[0] at first 76", "[0] now 96"} <= set(terminal.rows)


@pytest.mark.parametrize("editing", ["", "import readline"])
def test_input_works_in_rank_0(project, editing):
    script = project.script(f"{editing}\nif RANK == 0: print('hello', input('name? '))")
    with Terminal(project, *TWO, script) as terminal:
        terminal.expect("[0] name?")
        terminal.type("Adx\x7fa")
        terminal.expect("[0] name? Ada")
        terminal.type("\r")
        assert terminal.wait() == 0
        assert terminal.rows == ["[0] name? Ada", "[0] hello Ada"]


def test_a_breakpoint_that_every_rank_reaches_stops_in_rank_0(project):
    with Terminal(project, *TWO, project.script("answer = 42\nbreakpoint()\nprint('past')")) as terminal:
        terminal.expect("[1] past")
        terminal.expect("(Pdb)")
        terminal.type("p answer + 1\r")
        terminal.expect("[0] 43")
        terminal.type("c\r")
        assert terminal.wait() == 0
        assert terminal.rows[-1] == "[0] past"


def test_the_keyboard_is_restored_after_a_worker_dies_at_a_prompt(project):
    script = project.script("import readline\ninput('> ') if RANK == 0 else (await_mark('go'), sys.exit(3))")
    with Terminal(project, *TWO, script) as terminal:
        terminal.expect("[0] >")
        assert not termios.tcgetattr(terminal.master)[3] & termios.ICANON
        project.write("go")
        assert terminal.wait() == 3
        assert termios.tcgetattr(terminal.master)[3] & termios.ICANON


def test_ctrl_c_reaches_each_worker_once_and_a_second_one_kills(project):
    script = project.script("signal.signal(signal.SIGINT, lambda *_: print('asked')); ready(); linger()")
    with Terminal(project, *TWO, "--shutdown-timeout", 600, script) as terminal:
        project.await_ready(2)
        terminal.type("\x03")
        for text in ("Press Ctrl-C again", "[0] asked", "[1] asked"):
            terminal.expect(text)
        time.sleep(0.1)
        terminal.type("\x03")
        assert terminal.wait() == 130
        assert sum("asked" in row for row in terminal.rows) == 2
