"""Times infer-ops beside the peers that are installed, and writes the tables and plots of the docs."""

import argparse
import gc
import importlib.metadata
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import kernels
import torch

from . import compare, compression, offload, padding, report, sampling, timing
from .attention import formats, host_time, invariance, masks, merge, paged, prefill, warmup, wrappers
from .generate import families, first_call, long_context, many, pressed, reuse, steps, windows
from .generate.peers import Peers

ROOT = Path(__file__).resolve().parent.parent

# A suite yields workloads, which become one table and one plot. Its docstring is the page's title.
SUITES: dict[str, Callable[[Any], Iterator[timing.Workload]]] = {
    "prefill": prefill.prefill,
    "paged": paged.paged,
    "paged_variants": paged.paged_variants,
    "paged_fp8": paged.paged_fp8,
    "paged_int4": formats.paged_int4,
    "prefill_formats": formats.prefill_formats,
    "prefill_masks": masks.prefill_masks,
    "head_dims": masks.head_dims,
    "merge": merge.merge,
    "sampling": sampling.sampling,
    "sampling_variants": sampling.sampling_variants,
    "compression": compression.compression,
}
# Each of these does its own timing, and returns the text of its page.
PAGES: dict[str, Callable[[Any], str]] = {
    "offload": offload.offload,
    "offload_million": offload.offload_million,
    "offloaded_cache": offload.offloaded_cache,
    "padding": padding.padding,
    "compressed_cache": compression.compressed_cache,
    "batch_invariant": invariance.batch_invariant,
    "host_time": host_time.host_time,
    "wrappers": wrappers.wrappers,
    "warmup": warmup.warmup,
    "generate_first_call": first_call.first_call,
}
# These are also told which of transformers' loops to time.
GENERATE_PAGES: dict[str, Callable[[Any, Peers], str]] = {
    "generate": steps.llama,
    "generate_small": steps.qwen3_small,
    "generate_moe": steps.qwen3_moe,
    "generate_families": families.families,
    "generate_caches": long_context.caches,
    "generate_million": long_context.million,
    "generate_pressed": pressed.pressed,
    "generate_reuse": reuse.reuse,
    "generate_many": many.many,
    "generate_windows": windows.windows,
}
# Each gets a process of its own: transformers' default is far quicker at lengths that its process has already met.
MODEL_PAGES = "offloaded_cache", "compressed_cache"
# How `--against` times the pages that it can. It can time every suite.
PAGE_COMPARISONS: dict[str, Callable[[compare.Builds], Iterator[compare.Row]]] = {
    "batch_invariant": lambda builds: compare.on_gpu(builds, invariance.workloads()),
    "host_time": lambda builds: compare.on_host(builds, host_time.workloads()),
    "padding": lambda builds: compare.on_wall_clock(builds, [padding.workload()], padding.ROUNDS),
    "offload": lambda builds: compare.on_wall_clock(builds, offload.workloads(), offload.ROUNDS),
}
NAMES = [*SUITES, *PAGES, *GENERATE_PAGES]
COMPARABLE = [*SUITES, *PAGE_COMPARISONS]


def describe_machine() -> str:
    parts = [torch.cuda.get_device_name(), f"torch {torch.__version__}", f"cuDNN {torch.backends.cudnn.version()}"]
    for name, package in {"Triton": "triton", "FlashInfer": "flashinfer-python", "SGLang": "sglang"}.items():
        try:
            parts.append(f"{name} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            pass
    return ", ".join(parts)


def write_page(ops: Any, name: str, folder: Path, peers: Peers) -> None:
    if name in SUITES:
        title = SUITES[name].__doc__ or name
        body = run_suite(ops, name, title, folder)
    elif name in GENERATE_PAGES:
        title = GENERATE_PAGES[name].__doc__ or name
        body = GENERATE_PAGES[name](ops, peers)
    else:
        title = PAGES[name].__doc__ or name
        body = PAGES[name](ops)
    print(body, flush=True)
    report.write(folder, name, title, describe_machine(), body)


def run_suite(ops: Any, name: str, title: str, folder: Path) -> str:
    results = []
    for workload in SUITES[name](ops):
        print(f"{name}: {workload.name}", file=sys.stderr, flush=True)
        results.append(timing.measure(ops, workload))
    report.plot(title, results, folder / f"{name}.png")
    return f"{report.table(results)}\n![Ratios]({name}.png)\n"


def write_pages(names: list[str], build: Path, folder: Path, peers: Peers) -> None:
    """A page that fails does not cost the later ones."""
    ops = kernels.get_local_kernel(build)
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        gc.collect()  # the last page's model
        torch.cuda.empty_cache()
        try:
            if name in MODEL_PAGES and names != [name]:
                options = ["--build", str(build.resolve()), "--out", str(folder.resolve())]
                subprocess.run([sys.executable, "-m", "benchmarks.run", name, *options], cwd=ROOT, check=True)
            else:
                torch.manual_seed(0)
                write_page(ops, name, folder, peers)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"these pages failed: {', '.join(failed)}")


def compare_builds(names: list[str], build: Path, against: Path) -> None:
    """Prints each row as soon as it is measured, so that a run that is cut short is still of use."""
    builds = compare.Builds(new=kernels.get_local_kernel(build), old=kernels.get_local_kernel(against))
    print(f"--build is {builds.new.__name__}, and --against is {builds.old.__name__}. A ratio above 1 is a slowdown.")
    for name in names:
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        if name in SUITES:
            rows = compare.on_gpu(builds, SUITES[name](builds.new))
        else:
            rows = PAGE_COMPARISONS[name](builds)
        print(f"\n## {name}\n\n{compare.HEADING}")
        for row in rows:
            print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the output of `make build`")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    parser.add_argument(
        "--against", type=Path, metavar="BUILD", help="print our times over those of another build, and write nothing"
    )
    parser.add_argument(
        "--peers",
        choices=[each.name.lower() for each in Peers],
        default="all",
        help="which of transformers' loops the generate pages time: quick leaves out torch.compile and generate_batch",
    )
    args = parser.parse_args()
    for name in args.suites:
        if name not in NAMES:
            parser.error(f"unknown suite {name}: choose from {', '.join(NAMES)}")
        if args.against and name not in COMPARABLE:
            parser.error(f"--against cannot time {name}: choose from {', '.join(COMPARABLE)}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU, and torch sees none")

    if args.against:
        compare_builds(args.suites or COMPARABLE, args.build, args.against)
    else:
        write_pages(args.suites or NAMES, args.build, args.out, Peers[args.peers.upper()])


if __name__ == "__main__":
    main()
