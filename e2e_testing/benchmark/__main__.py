"""Times torch-kiln beside other engines, interleaved in one run. The peers need the extra `bench`."""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path

import iree.runtime
import torch
import transformers

from ..models.language import LANGUAGE_MODELS
from ..models.wide import MODELS
from . import figures, generation, losses, machine, narrow, races, report, stablehlo, training
from .engines import ENGINES, OURS, WORKER_STACK_FLAG, Subject
from .timing import CALLS_PER_TURN

SECTIONS = {
    "batch-1": functools.partial(races.fixed_size, 1),
    "batch-8": functools.partial(races.fixed_size, 8),
    "dynamic": races.dynamic_length,
    **{x.__name__: x for x in (figures.matmuls, figures.overhead, figures.memory, figures.scaling)},
    "losses": losses.losses,
    "architecture-losses": losses.architecture_losses,
    "following": figures.following,
    "large-models": figures.large_models,
    "half": narrow.half,
    "int8": narrow.int8,
    "autocast": narrow.autocast,
    "stablehlo": stablehlo.on_xla,
    "generation": generation.generation,
    "training": training.training,
}
PEERS = [name for name in ENGINES if name != OURS]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m e2e_testing.benchmark", description=__doc__)
    lists = {"section": SECTIONS, "model": MODELS, "peer": PEERS}
    for name, choices in {**lists, "language-model": LANGUAGE_MODELS, "weights": generation.WEIGHTS}.items():
        parser.add_argument(f"--{name}", action="append", choices=choices, help="repeatable; all by default")
    parser.add_argument("--turns", type=int, default=8, help=f"of {CALLS_PER_TURN} timed calls each")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="the file for the results")
    parser.add_argument("--chart", type=Path, help="an .svg or .png file for the results at batch 1")
    parser.add_argument(
        "--llama-cache",
        type=Path,
        default=Path.home() / ".cache" / "torch-kiln-benchmark",
        help="the folder that keeps llama.cpp's build and its GGUF files",
    )
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = _options()
    iree.runtime.flags.parse_flags(WORKER_STACK_FLAG)
    settings = races.Settings(
        options.model or list(MODELS),
        options.peer or PEERS,
        options.turns,
        options.language_model or list(LANGUAGE_MODELS),
        options.weights or list(generation.WEIGHTS),
        options.llama_cache,
    )
    results = {"machine": machine.description()}
    torch.set_num_threads(results["machine"]["threads"])
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as caches:
        os.environ.update(KILN_CACHE_DIR=f"{caches}/kiln", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
        # What a compiler does once in a process counts against no model.
        peers = [] if options.section == ["generation"] else settings.peers
        for name in {OURS, "torch.compile"} & {OURS, *peers}:
            ENGINES[name](Subject(torch.nn.GELU(), torch.ones(64)))
        for title in options.section or SECTIONS:
            rows = results[title] = []
            for row in SECTIONS[title](settings):
                rows.append(row)
                options.json.write_text(json.dumps(results, indent=2))
            if rows:
                print(f"## {title}\n\n{report.markdown(rows)}\n", flush=True)
    if options.chart and "batch-1" in results:
        report.draw(results["batch-1"], options.chart)


if __name__ == "__main__":
    main()
