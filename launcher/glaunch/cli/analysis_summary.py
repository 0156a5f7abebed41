"""An analysis as the terminal shows it: the findings first."""

from glaunch import messages
from glaunch.analysis.measured import FORMAT
from glaunch.analysis.runner import Analysis
from glaunch.analysis.wording import goodput_text, pace_text
from glaunch.cli.printing import print_table, printable
from glaunch.host.cpu_lists import format_cpu_list
from glaunch.messages import counted

_MOST_ROWS = 16


def print_summary(analysis: Analysis, report: str, quiet: bool) -> None:
    ranks = analysis.profile.ranks["rank"].to_list()
    if analysis.measured and not (quiet and analysis.profile.format != FORMAT):
        print(f"{pace_text(analysis.measured)}. Goodput: {goodput_text(analysis.measured['goodput'])}.")
    for finding in analysis.findings:
        print(printable(finding.message) + (f"\n  {printable(finding.advice)}" if finding.advice else ""))
    profile = analysis.profile
    if profile.format == FORMAT:
        if not analysis.findings:
            print("No slow rank, uneven work, wait for input, stall, slowdown or growing memory was found.")
    elif (
        not analysis.findings
        and profile.ops.is_empty()
        and profile.steps.is_empty()
        and profile.links.is_empty()
        and profile.spans.is_empty()
    ):
        print(
            f"No timings were analysed. The Flight Recorders of {counted(len(ranks), 'rank')} show no pending call."
        )
    elif not analysis.findings and analysis.skipped:
        print(
            f"Nothing stands out in what could be read of {counted(len(ranks), 'rank')}. Some was left out."
        )
    elif not analysis.findings:
        print(f"Nothing stands out in {counted(len(ranks), 'rank')}.")
    if not quiet and profile.format != FORMAT:
        print(f"\n{analysis.profile.format}, ranks {format_cpu_list(ranks)}")
        _print_tables(analysis)
    for what, why in analysis.skipped[:_MOST_ROWS]:
        messages.warn(printable(f"left out {what}: {why}."))
    if len(analysis.skipped) > _MOST_ROWS:
        messages.warn(f"left out {len(analysis.skipped) - _MOST_ROWS} more; the report lists them.")
    print(f"Report: {printable(report)}")


def _print_tables(analysis: Analysis) -> None:
    def number(value: float | None, divisor: float = 1e3) -> str | None:
        return (
            None
            if value is None
            else f"{value / divisor:.3g}"
            if value < 100 * divisor
            else f"{value / divisor:.0f}"
        )

    if (breakdown := analysis.tables.get("breakdown")) is not None and breakdown["compute_us"].count():
        # Of many ranks, those that wait least come first: the others wait for them.
        rows = (
            breakdown if breakdown.height <= _MOST_ROWS else breakdown.sort("non_compute_us", nulls_last=True)
        )
        times = rows.head(_MOST_ROWS).select(
            "rank", "compute_us", "non_compute_us", "idle_us", "overlap_percent"
        )
        titles = ("RANK", "COMPUTE ms", "NON-COMPUTE ms", "IDLE ms", "OVERLAP %")
        print_table(
            titles,
            [(rank, *map(number, spent), number(overlap, 1)) for rank, *spent, overlap in times.rows()],
        )
        print(
            f"... and {breakdown.height - _MOST_ROWS} ranks that wait longer\n"
            if rows is not breakdown
            else ""
        )
    if (ops := analysis.tables.get("costliest_ops")) is not None and ops.height:
        costliest = [
            (op["kind"], op["label"], op["bytes"], op["calls"], number(op["duration_us"]),
             number(op["wait_us"]), number(op["algorithm_gb_per_s"], 1))
            for op in ops.head(5).to_dicts()
        ]  # fmt: skip
        print_table(("OPERATION", "GROUP", "BYTES", "CALLS", "TIME ms", "WAITING ms", "GB/s"), costliest)
        print()
