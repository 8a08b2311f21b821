"""Results as Markdown and as a chart."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from ..conformance.support_page import table
from .engines import ENGINES, OURS
from .races import Row


def _lead(row: Row) -> float:
    return min(ms for name, ms in row["ms"].items() if name != OURS) / row["ms"][OURS]


def _engines(rows: Sequence[Row]) -> list[str]:
    return [name for name in ENGINES if any(name in row["ms"] for row in rows)]


def _number(value: float | None) -> str:
    return "fails" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _against_llama_cpp(race: Row) -> str:
    ours, theirs = race["ours"], race["theirs"]
    flash = " FA" if race["flash_attention"] == "on" else ""
    return f"{_number(ours)} / {_number(theirs)}{flash} = {ours / theirs:.2f}"


def _generation(rows: Sequence[Row]) -> str:
    speeds, figures = [], []
    for row in rows:
        names = {"Model": row["model"], "Weights": row["weights"]}
        speeds.append(names | {job: _against_llama_cpp(race) for job, race in row["races"].items()})
        figures.append(names | row["figures"])
    legend = "Tokens a second, torch-kiln's over llama.cpp's. FA: it is faster with flash attention."
    return f"{legend}\n\n{markdown(speeds)}\n\n{markdown(figures)}"


def markdown(rows: Sequence[Row]) -> str:
    if "races" in rows[0]:
        return _generation(rows)
    if "figure" in rows[0]:
        return "".join(f"- {x['figure']}: {_number(x['value'])} {x['unit']}\n" for x in rows)
    if "errors" not in rows[0]:
        cells = [[x if isinstance(x, str) else _number(x) for x in row.values()] for row in rows]
        return table(list(rows[0]), cells)
    engines = _engines(rows)
    compilers = [
        name for name in ("torch.compile", OURS) if any(name in x.get("compile_s", ()) for x in rows)
    ]
    lines = []
    for is_held_out, group in itertools.groupby(rows, lambda row: row.get("is_held_out", False)):
        for x in (part := list(group)):
            times = [_number(x["ms"].get(name)) for name in engines]
            waits = [_number(x["compile_s"].get(name)) for name in compilers]
            lines.append([x["model"], *times, f"{_lead(x):.2f}", f"{x['share_of_peak']:.0%}", *waits])
        title, mean = (
            "Geometric mean" + ", held out" * is_held_out,
            statistics.geometric_mean(map(_lead, part)),
        )
        lines.append([title, *[""] * len(engines), f"{mean:.2f}", *[""] * (1 + len(compilers))])
    return table(["Model", *engines, "Lead", "Of peak", *(f"Compile (s), {x}" for x in compilers)], lines)


def draw(rows: Sequence[Row], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(9, 3.6), layout="constrained")
    axes, ranked = figure.subplots(), sorted(rows, key=_lead)
    for is_held_out, label, colour in ((False, "tuned on", "#d9480f"), (True, "held out", "#1971c2")):
        places = [place for place, x in enumerate(ranked) if x["is_held_out"] == is_held_out]
        axes.bar(places, [_lead(ranked[place]) - 1 for place in places], bottom=1, label=label, color=colour)
    axes.set_xticks(range(len(rows)), [x["model"] for x in ranked], rotation=60, ha="right")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_ylabel("Speed over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, metadata={"Date": None})
