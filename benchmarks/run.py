"""Times infer-ops beside the peers that are installed, and writes the tables and plots of the docs."""

import argparse
import importlib.metadata
import subprocess
import sys
from pathlib import Path
from typing import Any

import kernels
import torch

from . import attention, compression, generate, invariance, offload, overhead, paged, report, sampling, timing

ROOT = Path(__file__).resolve().parent.parent
SUITES = {
    suite.__name__: suite
    for suite in (
        *(attention.prefill, paged.paged, paged.paged_variants, paged.paged_fp8, attention.merge),
        *(sampling.sampling, sampling.sampling_variants, compression.compression),
    )
}
# Each of these returns its own page.
PAGES = {page.__name__: page for page in (offload.offload, offload.offload_million, offload.offloaded_cache)}
PAGES |= {page.__name__: page for page in (compression.padding, compression.compressed_cache)}
PAGES |= {page.__name__: page for page in (invariance.batch_invariant, overhead.host_time, overhead.warmup)}
PAGES |= {generate.generate.__name__: generate.generate}
NAMES = [*SUITES, *PAGES]
# Each gets a process of its own: transformers' default is far quicker at lengths that its process has already met.
MODEL_PAGES = "offloaded_cache", "compressed_cache", "generate"


def describe_machine() -> str:
    parts = [torch.cuda.get_device_name(), f"torch {torch.__version__}", f"cuDNN {torch.backends.cudnn.version()}"]
    for name, package in ("Triton", "triton"), ("FlashInfer", "flashinfer-python"), ("SGLang", "sglang"):
        parts += [f"{name} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return ", ".join(parts)


def run_suite(ops: Any, name: str, title: str, folder: Path) -> str:
    results = []
    for workload in SUITES[name](ops):
        print(f"{name}: {workload.name}", file=sys.stderr, flush=True)
        results.append(timing.measure(workload))
    report.plot(title, results, folder / f"{name}.png")
    return f"{report.table(results)}\n![Ratios]({name}.png)\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the output of `make build`")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in NAMES]:
        parser.error(f"unknown suite {unknown[0]}: choose from {', '.join(NAMES)}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU, and torch sees none")

    ops = kernels.get_local_kernel(args.build)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.suites or NAMES:
        torch.cuda.empty_cache()
        if name in MODEL_PAGES and args.suites != [name]:
            options = "--build", str(args.build.resolve()), "--out", str(args.out.resolve())
            subprocess.run([sys.executable, "-m", "benchmarks.run", name, *options], cwd=ROOT, check=True)
            continue
        torch.manual_seed(0)
        title = (SUITES[name] if name in SUITES else PAGES[name]).__doc__ or name
        body = run_suite(ops, name, title, args.out) if name in SUITES else PAGES[name](ops)
        print(body, flush=True)
        report.write(args.out, name, title, describe_machine(), body)


if __name__ == "__main__":
    main()
