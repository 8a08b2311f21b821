"""Results as Markdown and as a chart."""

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
    lines = [
        [
            x["model"],
            *(_number(x["ms"].get(name)) for name in engines),
            f"{_lead(x):.2f}",
            f"{x['share_of_peak']:.0%}",
        ]
        for x in rows
    ]
    mean = statistics.geometric_mean(map(_lead, rows))
    lines.append(["Geometric mean", *[""] * len(engines), f"{mean:.2f}", ""])
    text = table(["Model", *engines, "Lead", "Of peak"], lines)
    compilers = [name for name in ("torch.compile", OURS) if name in rows[0].get("compile_s", ())]
    for name in compilers:
        times = ", ".join(f"{x['model']} {_number(x['compile_s'].get(name))}" for x in rows)
        text += f"\nSeconds to the first result, {name}: {times}"
    return text


def draw(rows: Sequence[Row], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(9, 3.2), layout="constrained")
    axes, engines = figure.subplots(), _engines(rows)
    width = 0.84 / len(engines)
    for place, name in enumerate(engines):
        speeds = [x["ms"][OURS] / x["ms"].get(name, float("inf")) for x in rows]
        places = [number + (place + 0.5) * width - 0.42 for number in range(len(rows))]
        axes.bar(
            places,
            speeds,
            width,
            label=name,
            color="#d9480f" if name == OURS else f"C{(0, 2, 4, 9, 7)[place]}",
        )
    axes.set_xticks(range(len(rows)), [x["model"] for x in rows])
    axes.set_ylabel("Speed, as a share of torch-kiln's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, metadata={"Date": None})
