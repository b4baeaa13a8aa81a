"""Turn compare.py's lines into a table for each model, and a chart in the named SVG file."""

import json
import sys
from html import escape
from itertools import groupby
from pathlib import Path

COLOURS = {"multigraft": "#1f6feb", "vllm": "#d4a72c", "llama.cpp": "#8250df"}
NAMES = {"multigraft": "multigraft", "vllm": "vLLM", "llama.cpp": "llama.cpp"}
LEFT, WIDTH, BAR = 110, 480, 14


def title(row: dict) -> str:
    return f"{Path(row['model']).name} in {row['format']}"


def table(rows: list[dict]) -> str:
    lines = ["| workload | tokens a second | share of the limit | GB/s | vLLM | llama.cpp |"]
    lines.append("|---" * 6 + "|")
    for row in rows:
        speeds, ratios = row["tok_s"], row["ratio_to"]
        cells = [f"`{row['workload']}`", f"{speeds['multigraft']:,.0f}", f"{ratios['limit']:.0%}"]
        cells.append(f"{row['GB_s']:.0f}")
        cells += [
            f"{speeds[peer]:,.0f} (ours is {ratios[peer]:.1f} times)" if peer in speeds else ""
            for peer in ("vllm", "llama.cpp")
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[dict]) -> str:
    def text(x: float, y: float, words: str, anchor: str = "start") -> str:
        return f'<text x="{x:.0f}" y="{y + BAR - 3}" text-anchor="{anchor}">{words}</text>'

    parts = [text(LEFT, 6, "Tokens a second. The grey track ends at the machine's limit.")]
    y, last = 32, None
    for row in rows:
        if title(row) != last:
            parts.append(text(LEFT, y, escape(last := title(row))))
            y += BAR + 6
        speeds = row["tok_s"]
        scale = WIDTH / max(speeds.values())
        parts.append(text(LEFT - 8, y, row["workload"], "end"))
        for engine in (each for each in COLOURS if each in speeds):
            length = scale * speeds[engine]
            for width, colour in ((scale * speeds["limit"], "#eaeef2"), (length, COLOURS[engine])):
                size = f'width="{width:.0f}" height="{BAR - 1}"'
                parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(text(LEFT + length + 5, y, f"{NAMES[engine]} {speeds[engine]:,.0f}"))
            y += BAR
        y += 10
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 90}" height="{y}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = [json.loads(line) for line in sys.stdin]
    for name, rows in groupby(results, title):
        print(f"{name}:\n\n{table([*rows])}\n")
    Path(sys.argv[1]).write_text(chart(results))
