"""Draw the speed-ups in compare.py's --json files: python chart.py RESULTS.json... > chart.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path

from compare import speedup

LABELS, WIDTH, ROW, TOP = 150, 520, 17, 24
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256)


def position(ratio):
    """On a logarithmic scale, so that twice as slow is as long as twice as fast."""
    return LABELS + WIDTH * math.log(max(ratio, TICKS[0]) / TICKS[0], TICKS[-1] / TICKS[0])


def text(x, y, words, anchor):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def main():
    results = {
        name: r for file in sys.argv[1:] for name, r in json.loads(Path(file).read_text()).items()
    }
    height = TOP + ROW * len(results) + 8
    size = f'width="{LABELS + WIDTH + 50}" height="{height}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print(f'<rect {size} fill="white"/>')
    for tick in TICKS:
        colour = "#333" if tick == 1 else "#ddd"
        print(f'<path d="M{position(tick):.0f} {TOP - 4}V{height - 6}" stroke="{colour}"/>')
        print(text(position(tick), 14, f"{tick}x", "middle"))
    for row, (name, result) in enumerate(results.items()):
        ratio, y = speedup(result), TOP + ROW * row
        left, right = sorted((position(1), position(ratio)))
        colour = "#2b6cb0" if ratio >= 1 else "#c53030"
        print(f'<path d="M{left:.0f} {y + 7}H{right:.0f}" stroke="{colour}" stroke-width="12"/>')
        print(
            text(LABELS - 8, y + 11, name, "end"), text(right + 5, y + 11, f"{ratio:.2f}", "start")
        )
    print("</svg>")


if __name__ == "__main__":
    main()
