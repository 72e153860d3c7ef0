"""Results as a Markdown table and as a chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .contenders import CONTENDERS, OPENCV, OURS
from .problem import WORKS

Row = dict[str, Any]


def _is_right(row: Row) -> bool:
    return "ms" in row and not row["wrong"]


def _lines(rows: list[Row]) -> Iterator[tuple[str, str, dict[str, Row]]]:
    for work in WORKS:
        for problem in dict.fromkeys(row["problem"] for row in rows):
            if peers := {
                r["peer"]: r for r in rows if (r["problem"], r["work"]) == (problem, work)
            }:
                yield problem, work, peers


def _best(peers: dict[str, Row], measure: str) -> float | None:
    """Among the correct peers that differentiate."""
    rivals = (row for peer, row in peers.items() if peer not in (OURS, OPENCV) and _is_right(row))
    return min((row[measure] for row in rivals if measure in row), default=None)


def ratio(peers: dict[str, Row]) -> float | None:
    best = _best(peers, "ms")
    return best / peers[OURS]["ms"] if best and _is_right(peers.get(OURS, {})) else None


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def cell(row: Row | None) -> str:
    if row is None or "ms" not in row:
        return "failed" if row else ""
    return f"({_number(row['ms'])}, wrong)" if row["wrong"] else _number(row["ms"])


def markdown(machine: Row, rows: list[Row]) -> str:
    names = [peer for peer in CONTENDERS if any(row["peer"] == peer for row in rows)]
    bandwidth = machine.get("copy_gb_s")
    last = ["our GB/s", "share of copy"] if bandwidth else ["our MB", "leanest peer's MB"]
    table = [["problem", "work", *(f"{name}, ms" for name in names), "ratio", *last]]
    table.append(["---"] * len(table[0]))
    ratios: dict[str, list[float]] = {}
    for problem, work, peers in _lines(rows):
        our, factor = peers.get(OURS, {}), ratio(peers)
        if factor:
            ratios.setdefault(work, []).append(factor)
        if bandwidth:
            rate = our["moved_mb"] / our["ms"] if "ms" in our else 0
            last = [_number(rate), f"{rate / bandwidth:.0%}"]
        else:
            last = [
                "" if x is None else f"{x:.0f}"
                for x in (our.get("peak_mb"), _best(peers, "peak_mb"))
            ]
        times = (cell(peers.get(name)) for name in names)
        table.append([problem, work, *times, f"{factor:.2f}x" if factor else "", *last])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table]
    text.append("")
    for work, values in ratios.items():
        mean = statistics.geometric_mean(values)
        text.append(
            f"- {work}: geometric mean {mean:.2f}x of {len(values)}, least {min(values):.2f}x"
        )
    for row in rows:
        if reason := row.get("failed") or row.get("wrong"):
            text.append(f"- {row['peer']}, {row['problem']}, {row['work']}: {reason[:200]}")
    text.append("- " + ", ".join(f"{key} {value}" for key, value in machine.items()))
    return "\n".join(text) + "\n"


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {(problem, work): ratio(peers) for problem, work, peers in _lines(rows)}
    problems = list(dict.fromkeys(problem for problem, _ in ratios))
    works = list(dict.fromkeys(work for _, work in ratios))
    figure = Figure((8, 1.2 + 0.22 * len(ratios)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(works)
    for i, work in enumerate(works):
        values = [ratios.get((problem, work)) or 0 for problem in problems]
        places = [j - 0.4 + (i + 0.5) * height for j in range(len(problems))]
        bars = axes.barh(places, values, height, label=work)
        axes.bar_label(bars, [f"{x:.1f}x" if x else "" for x in values], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(problems)), problems)
    axes.set_xlabel("the fastest correct peer's time over pyhalgrad's")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=len(works))
    figure.savefig(path, dpi=110)
