"""Formats results as terminal lines and as Markdown tables for the docs."""

import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import median

import peers

from bench_suite.measure import BYTES, MB, PER_SECOND

_PEERS = ("acp-sdk", "qwen", "server-filesystem", "srt", "codex-acp")
_SUFFIXES = {"speedup": " as fast", "ratio": " as much", "overhead": " more", "absolute": ""}


def format_number(value):
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_quantity(value, unit):
    if unit == PER_SECOND:
        return f"{format_number(float(f'{value:.3g}'))}/s"
    if unit == BYTES:
        return f"{format_number(round(value / MB, 1) or 0)} MB"
    scale, name = (1, "s") if abs(value) >= 1 else (1e3, "ms") if abs(value) >= 1e-3 else (1e6, "µs")
    return f"{format_number(value * scale)} {name}"


def format_cells(result):
    """Return the cells: subject, baseline, comparison, range over the rounds, target, and verdict."""
    case, values = result.case, result.round_values

    def format_metric(value):
        return (
            f"{format_number(round(value, 2))}x"
            if result.metric in ("speedup", "ratio")
            else format_quantity(value, case.unit)
        )

    return [
        format_quantity(median(result.subject_samples), case.unit),
        format_quantity(median(result.baseline_samples), case.unit) if result.baseline_samples else "",
        format_metric(median(values)) + _SUFFIXES[result.metric] if result.metric != "absolute" else "",
        f"{format_metric(min(values))} to {format_metric(max(values))}" if len(values) > 1 else "",
        f"{'≥' if result.is_higher_better else '≤'} {format_metric(case.target.bound)}"
        if case.target.bound
        else "",
        ("met" if result.meets_target else "MISSED") if case.target.bound else "",
    ]


HEADINGS = ["Ours", "Other", "Comparison", "Spread", "Target", ""]


def format_terminal_line(name, columns):
    return "{:<36}{:>12}{:>12}  {:<16}{:<26}{:<12}{}".format(name, *columns).rstrip()


def format_table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def format_group_table(results):
    """Format a table with one row per case. `results` is keyed by full case name."""
    rows = [
        [f"`{name}`", result.case.title, result.case.baseline_label, *format_cells(result)]
        for name, result in results.items()
    ]
    return format_table(["Case", "Work", "Beside", *HEADINGS], rows)


def format_matrix_table(results):
    """Format one row per job and one column per interface. Cells are times without / with the audit log."""
    rows, interfaces = {}, {}
    for result in results.values():
        job, interface = result.case.name.split("/")
        with_log, without_log = format_cells(result)[:2]
        rows.setdefault((f"`{job}`", result.case.title), {})[interface] = f"{without_log} / {with_log}"
        interfaces[interface] = None
    body = [[*labels, *(row.get(name, "") for name in interfaces)] for labels, row in rows.items()]
    return format_table(["Case", "Work", *interfaces], body)


def describe_machine(context, command):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    filesystem_type = subprocess.check_output(
        ["df", "--output=fstype", context.temporary_directory], text=True
    ).split()[-1]
    tools = (subprocess.check_output([name, "--version"], text=True).split("\n")[0] for name in ("git", "rg"))
    machine = [
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory / 2**30:.0f} GiB",
        f"Linux {'.'.join(platform.release().split('.')[:2])}, {filesystem_type}",
        f"Python {platform.python_version()} and Node {peers.find_node().version}",
    ]
    peer_versions = [*("`{}` {}".format(*peers.PINNED_PACKAGES[name]) for name in _PEERS), *tools]
    return f"Measured by `{command}` on {', '.join(machine)}.\nPeers: {', '.join(peer_versions)}."


def replace_sections(page, sections):
    """Replace the text between `<!-- NAME -->` and `<!-- /NAME -->` in `page` with `sections[NAME]`."""
    text = page.read_text()
    for name, content in sections.items():
        start_marker, end_marker = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = (
            f"{text[: text.index(start_marker)]}{start_marker}\n{content}\n{text[text.index(end_marker) :]}"
        )
    page.write_text(text)
