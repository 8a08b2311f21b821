"""The measured support for each operator, which `e2e_testing.measure` records."""

import csv
from pathlib import Path

import click

RECORD = Path(__file__).with_name("op_support.csv")


def matching(pattern: str, route: str | None, dtype: str | None, only_refused: bool) -> list[dict[str, str]]:
    with RECORD.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    dtypes = sorted({name for row in rows for name in row["inputs"].split()})
    if dtype and dtype not in dtypes:
        raise click.BadParameter(f"{dtype!r} is none of {', '.join(dtypes)}", param_hint="--dtype")
    if not (rows := [row for row in rows if pattern.lower() in row["name"].lower()]):
        raise click.ClickException(f"no operator has {pattern!r} in its name; they are named as in `torch.`")
    return [
        row | {"inputs": dtype or row["inputs"]}
        for row in rows
        if route in (None, row["through"])
        and dtype in (None, *row["inputs"].split())
        and not (only_refused and row["status"] == "pass")
    ]
