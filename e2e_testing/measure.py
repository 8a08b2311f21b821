"""Compares PyTorch's OpInfo operators, transformers' architectures and pretrained models with eager.

With no options it measures everything, and rewrites the records and docs/support.md.
"""

import argparse
import collections
import os
import re
import sys
import time

from .conformance import support_page
from .conformance.opinfo import DTYPES, INVALID
from .conformance.record import ROUTES, Outcomes, grouped
from .conformance.suites import DEPTH, SUITES, Limits, Suite
from .harness import workers
from .harness.framework import TARGETS
from .harness.outcome import Outcome


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--suite", action="append", choices=SUITES, help="all by default")
    parser.add_argument("--through", action="append", choices=ROUTES, help="all by default")
    parser.add_argument("--only", choices=["missing", "failing"], help="by what the record says")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    unrecorded = parser.add_argument_group("With these, nothing is recorded")
    unrecorded.add_argument("--target", action="append", choices=TARGETS)
    unrecorded.add_argument("--dtype", action="append", choices=[*DTYPES, INVALID])
    unrecorded.add_argument("--samples", type=int, help="the most for each op and dtype, or 0 for all")
    return parser.parse_args()


def _is_selected(recorded: Outcomes | None, only: str | None) -> bool:
    if only == "failing":
        return any(outcome.status in ("wrong", "crash") for outcome in (recorded or {}).values())
    return only is None or recorded is None


def _measure(suite: Suite, options: argparse.Namespace) -> dict[tuple[str, str], Outcomes]:
    limits: Limits = {
        dtype: DEPTH[dtype] if options.samples is None else options.samples
        for dtype in options.dtype or DEPTH
    }
    entries, measured = suite.record.read(), {}
    routes = options.target or [x for x in suite.routes if x in (options.through or ROUTES)]
    jobs = [
        (name, route)
        for name in filter(re.compile(options.pattern).search, suite.names)
        for route in routes
        if _is_selected(entries.get((name, route)), options.only)
    ]

    def check(name: str, route: str) -> Outcomes:
        return suite.check(name, route if options.target else ROUTES[route], limits)

    start = time.monotonic()
    for job, outcomes in workers.results(check, jobs, options.workers):
        measured[job] = {"f32": Outcome("crash", "the process died")} if outcomes is None else outcomes
        print(f"[{len(measured)}/{len(jobs)}, {time.monotonic() - start:.0f} s]", *job, file=sys.stderr)
        for outcome, inputs in grouped(measured[job]).items():
            if outcome.status != "pass":
                print(outcome.status, *job, f"{' '.join(inputs)}: {outcome.reason}", flush=True)
        if not options.target and limits == DEPTH:
            suite.record.write(suite.record.read() | {job: measured[job]})
    return measured


def main() -> None:
    options = _options()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for title in options.suite or SUITES:
        for (_, route), outcomes in _measure(SUITES[title], options).items():
            for inputs, outcome in outcomes.items():
                counts[f"{title}, {route}, {inputs}"][outcome.status] += 1
    support_page.PAGE.write_text(support_page.text(), encoding="utf-8")
    for title, count in sorted(counts.items()):
        print(f"{title}: {count['pass'] / count.total():.1%} of {count.total()} pass; {dict(count)}")
    sys.exit(any(count["wrong"] or count["crash"] for count in counts.values()))


if __name__ == "__main__":
    main()
