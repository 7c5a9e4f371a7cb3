"""Draws docs/performance.svg from the first table of docs/performance.md."""

from html import escape
from math import log
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
WIDTH, LABELS, ROW, TOP = 900, 400, 20, 50
TICKS = (0.05, 0.1, 0.2, 0.5, 1, 2, 5)
MET, MISSED, NO_TARGET = "#0072b2", "#d55e00", "#888"


def rows_of(page):
    table = page[page.index("| Work | Peer |") :].partition("\n\n")[0]
    for line in table.splitlines()[2:]:
        work, peer, _, _, ratio, target = (cell.strip(" *").replace("`", "") for cell in line.split("|")[1:-1])
        yield f"{work} / {peer}", float(ratio), float(target) if target else None


def place(ratio):
    return round(LABELS + 20 + (WIDTH - LABELS - 60) * log(ratio / TICKS[0]) / log(TICKS[-1] / TICKS[0]))


def text(x, y, anchor, words):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(page):
    rows = list(rows_of(page))
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        text(WIDTH // 2, 18, "middle", "kcache's time / the peer's. A black mark is the target; orange misses it."),
    ]
    for tick in TICKS:
        parts += [f'<path d="M{place(tick)} {TOP}V{bottom}" stroke="#ccc"/>']
        parts += [text(place(tick), TOP - 6, "middle", f"{tick}x")]
    for index, (label, ratio, target) in enumerate(rows):
        y = TOP + ROW * index + ROW // 2
        colour = NO_TARGET if target is None else MET if ratio <= target else MISSED
        parts += [text(LABELS, y + 4, "end", label)]
        parts += [f'<path d="M{place(1)} {y}H{place(ratio)}" stroke="{colour}" stroke-width="12"/>']
        if target is not None:
            parts += [f'<path d="M{place(target)} {y - 8}v16" stroke="black" stroke-width="2"/>']
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw(PAGE.read_text()))
