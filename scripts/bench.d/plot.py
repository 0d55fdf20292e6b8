# SPDX-License-Identifier: GPL-2.0
"""Draws our added cost, over in-tree's, as SVG."""

from results import CASES, VHCA_COMPARISONS, Results

# Mid-tones on no background, which can be read on white and on black.
INK, BAR = "#777777", "#3d85d1"
WIDTH, LEFT, LONGEST, TOP, ROW = 640, 215, 370, 52, 18


def text(x: float, y: float, words: str, style: str = "") -> str:
    """Its middle is at height y."""
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" {style}>{words}</text>'


def upright(x: float, top: float, bottom: float, style: str) -> str:
    """A vertical line."""
    return f'<path d="M{x:.0f} {top:.0f}V{bottom:.0f}" {style}/>'


def plot(results: Results) -> str:
    """A bar for each link and case."""
    panels = {
        link: bars
        for link in VHCA_COMPARISONS
        if (bars := {case: cost for case in CASES if (cost := results.added(link, case))})
    }
    if not panels:
        raise ValueError("a plot needs a case on veth, on the in-tree driver and on ours")
    scale = LONGEST / max(1, *(cost for bars in panels.values() for cost in bars.values()))

    shapes, y = [], TOP
    for link, bars in panels.items():
        shapes.append(text(8, y, VHCA_COMPARISONS[link][0], 'font-weight="bold"'))
        for case, cost in bars.items():
            y += ROW
            shapes += [
                text(20, y, CASES[case]),
                f'<path d="M{LEFT} {y - 5}h{max(cost, 0) * scale:.0f}v10H{LEFT}z" fill="{BAR}"/>',
                text(WIDTH - 8, y, f"{cost:.2f}", 'text-anchor="end"'),
            ]
        y += ROW + 8
    title = "Guest instructions above veth's, ours over in-tree's. Shorter is better."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        f'viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f"<title>{title}</title>",
        text(8, 12, title, 'font-size="14"'),
        *shapes,
    ]
    for share, name in (0, "veth"), (1, "in-tree"):
        lines.append(text(LEFT + share * scale, TOP - 12, name, 'text-anchor="middle"'))
        lines.append(upright(LEFT + share * scale, TOP, y - ROW + 4, f'stroke="{INK}"'))
    return "\n".join([*lines, "</svg>"])
