"""Draws docs/performance.svg from the first table of docs/performance.md."""

from html import escape
from math import log
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
WIDTH, LABELS, BAR, TOP = 820, 250, 17, 50
TICKS = (0.001, 0.01, 0.1, 1, 10, 100)
OWN_CACHE, KCACHE, NEW_NODE = "#999", "#8fc1e3", "#0072b2"


def cells_of(page):
    table = page[page.index("| Job |") :].partition("\n\n")[0]
    return [[cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in table.splitlines()]


def place(seconds):
    return round(LABELS + (WIDTH - LABELS - 30) * log(max(seconds / TICKS[0], 1)) / log(TICKS[-1] / TICKS[0]))


def text(x, y, anchor, words, weight="normal"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def draw(page):
    headings, _, *rows = cells_of(page)
    bottom = TOP + BAR * len(headings) * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        text(WIDTH // 2, 18, "middle", "Time to the first result, on a logarithmic scale. Shorter is better."),
    ]
    for tick in TICKS:
        parts += [f'<path d="M{place(tick)} {TOP - 4}V{bottom}" stroke="#ddd"/>']
        parts += [text(place(tick), TOP - 10, "middle", f"{tick} s")]
    for number, (job, *times) in enumerate(rows):
        top = TOP + BAR * len(headings) * number + BAR // 2
        parts += [text(10, top + 4, "start", job, "bold")]
        for line, (heading, time) in enumerate(zip(headings[1:], times, strict=True)):
            y, end = top + BAR * line, place(float(time.removesuffix(" s")))
            colour = NEW_NODE if "new node" in heading else KCACHE if "kcache" in heading else OWN_CACHE
            parts += [text(LABELS - 8, y + 4, "end", heading), text(end + 5, y + 4, "start", time)]
            parts += [f'<path d="M{LABELS} {y}H{end}" stroke="{colour}" stroke-width="{BAR - 4}"/>']
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(PAGE.read_text()))
