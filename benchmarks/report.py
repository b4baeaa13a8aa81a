"""Turn compare.py's lines into one table, and a chart in the named SVG file."""

import json
import sys
from html import escape
from pathlib import Path

from harness.load import WORKLOADS

COLOURS = {"multigraft": "#1f6feb", "vllm": "#d4a72c", "llama.cpp": "#8250df"}
NAMES = {"multigraft": "multigraft", "vllm": "vLLM", "llama.cpp": "llama.cpp"}
LEFT, WIDTH, BAR = 110, 480, 14


def title(row: dict) -> str:
    return f"{Path(row['model']).name.removesuffix('-Instruct')} in {row['format']}"


def number(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def table(rows: list[dict]) -> str:
    lines = ["| model | workload | tokens a second | share of the limit | vLLM | llama.cpp |"]
    lines.append("|---" * 6 + "|")
    for previous, row in zip([None, *rows], rows, strict=False):
        speeds, ratios = row["tok_s"], row["ratio_to"]
        cells = ["" if previous and title(previous) == title(row) else title(row)]
        cells += [f"`{row['workload']}`", number(speeds["multigraft"]), f"{ratios['limit']:.0%}"]
        cells += [
            f"{number(speeds[peer])} (ours is {ratios[peer]:.1f} times)" if peer in speeds else ""
            for peer in ("vllm", "llama.cpp")
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine(rows: list[dict]) -> str:
    def span(key: str) -> str:
        values = sorted({round(row[key]) for row in rows})
        return f"{values[0]:,}" + (f" to {values[-1]:,}" if values[1:] else "")

    return (
        f"The limits rest on {span('GB_s')} GB/s, {span('GFLOP_s')} GFLOP/s and, for quantized "
        f"weights, {span('quantized_GOP_s')} GOP/s."
    )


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
            parts.append(text(LEFT + length + 5, y, f"{NAMES[engine]} {number(speeds[engine])}"))
            y += BAR
        y += 10
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 110}" height="{y}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = [json.loads(line) for line in sys.stdin]
    titles = [*map(title, results)]
    results.sort(key=lambda row: (titles.index(title(row)), [*WORKLOADS].index(row["workload"])))
    print(f"{table(results)}\n\n{machine(results)}")
    Path(sys.argv[1]).write_text(chart(results))
