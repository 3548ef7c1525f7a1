"""Renders the SVG chart of acp-server's speedup over each baseline, on a logarithmic axis."""

import math
from html import escape
from statistics import median

from bench_suite.report import format_number

WIDTH, LEFT, RIGHT, TOP, ROW_HEIGHT = 800, 250, 730, 64, 24
FASTER_COLOR, SLOWER_COLOR, TEXT_COLOR, GRID_COLOR = "#4c8fd6", "#e08a3c", "#1f2328", "#d8dee4"


def render_svg(results):
    results_by_baseline = {}
    for result in results:
        if result.metric == "speedup":
            results_by_baseline.setdefault(result.case.baseline_label, []).append(result)
    plotted_results = [
        result for baseline_results in results_by_baseline.values() for result in baseline_results
    ]
    ratios = [
        1,
        *(
            ratio
            for result in plotted_results
            for ratio in (*result.round_values, result.case.target.bound or 1)
        ),
    ]
    min_exponent, max_exponent = math.floor(math.log2(min(ratios))), math.ceil(math.log2(max(ratios)))
    bottom = TOP + ROW_HEIGHT * (len(plotted_results) + len(results_by_baseline))

    def scale_x(ratio):
        return round(
            LEFT + (RIGHT - LEFT) * (math.log2(ratio) - min_exponent) / (max_exponent - min_exponent), 1
        )

    elements = [
        f'<rect width="{WIDTH}" height="{bottom + 34}" fill="white"/>',
        _render_text(16, 26, "Times as fast as the peer", attributes='font-size="16" font-weight="bold"'),
        _render_text(
            16, 46, "Bar: the median round. Line: the worst round to the best. Diamond: the target."
        ),
    ]
    for exponent in range(min_exponent, max_exponent + 1):
        tick_x, label = scale_x(2**exponent), f"{2**exponent}x" if exponent >= 0 else f"1/{2**-exponent}"
        elements += [
            _render_line(tick_x, TOP, tick_x, bottom, GRID_COLOR if exponent else TEXT_COLOR),
            _render_text(tick_x, bottom + 18, label, "middle"),
        ]
    y = TOP - ROW_HEIGHT // 2
    for baseline, baseline_results in results_by_baseline.items():
        y += ROW_HEIGHT
        elements.append(_render_text(16, y + 4, f"Beside {baseline}", attributes='font-weight="bold"'))
        for result in baseline_results:
            y += ROW_HEIGHT
            elements += _render_row(result, scale_x, y)
    size = f'width="{WIDTH}" height="{bottom + 34}" viewBox="0 0 {WIDTH} {bottom + 34}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start_tag, *elements, "</svg>\n"])


def _render_row(result, scale_x, y):
    ratios = result.round_values
    ratio = median(ratios)
    start, end = sorted((scale_x(1), scale_x(ratio)))
    color = FASTER_COLOR if ratio >= 1 else SLOWER_COLOR
    yield _render_text(28, y + 4, result.case.title)
    yield f'<rect x="{start}" y="{y - 8}" width="{end - start:.1f}" height="16" fill="{color}"/>'
    yield _render_line(scale_x(min(ratios)), y, scale_x(max(ratios)), y, TEXT_COLOR)
    if bound := result.case.target.bound:
        yield f'<path d="M{scale_x(bound)} {y - 6}l6 6l-6 6l-6 -6z" fill="white" stroke="{TEXT_COLOR}"/>'
    yield _render_text(WIDTH - 16, y + 4, f"{format_number(round(ratio, 2))}x", "end")


def _render_text(x, y, text, anchor="start", attributes=""):
    text = escape(text.replace("`", ""))
    return f'<text x="{x}" y="{y}" fill="{TEXT_COLOR}" text-anchor="{anchor}" {attributes}>{text}</text>'


def _render_line(x1, y1, x2, y2, color):
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{color}"/>'
