"""The recorded outcomes of a suite, as a CSV file with a row for each outcome of each entry."""

import collections
import csv
from dataclasses import dataclass
from pathlib import Path

from torch_kiln._support.files import replacing

from ..harness.outcome import Outcome

ROUTES = {"linalg": "cpu", "tosa": "tosa", "stablehlo": "stablehlo"}
"""The target that measures each."""
Outcomes = dict[str, Outcome]
"""By kind of input, such as a dtype. It is empty for what cannot be tested."""
_UNTESTED = ("untested", "", "torch.export cannot capture it")


@dataclass(frozen=True)
class Record:
    path: Path

    def read(self) -> dict[tuple[str, str], Outcomes]:
        """By name and route."""
        entries: dict[tuple[str, str], Outcomes] = collections.defaultdict(dict)
        if self.path.exists():
            with self.path.open(encoding="utf-8", newline="") as file:
                for row in csv.DictReader(file):
                    outcome = Outcome(row["status"], row["reason"])
                    entries[row["name"], row["through"]] |= dict.fromkeys(row["inputs"].split(), outcome)
        return dict(entries)

    def write(self, entries: dict[tuple[str, str], Outcomes]) -> None:
        """An interrupted run keeps what it has measured."""
        with (
            replacing(self.path) as draft,
            draft.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["name", "through", "status", "inputs", "reason"])
            for key, outcomes in sorted(entries.items()):
                rows = [(x.status, " ".join(inputs), x.reason) for x, inputs in grouped(outcomes).items()]
                writer.writerows([*key, *row] for row in sorted(rows) or [_UNTESTED])


def grouped(outcomes: Outcomes) -> dict[Outcome, list[str]]:
    groups = collections.defaultdict(list)
    for inputs, outcome in outcomes.items():
        groups[outcome].append(inputs)
    return groups
