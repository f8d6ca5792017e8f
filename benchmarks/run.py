"""Times infer-ops beside the peers that are installed, and writes the tables and plots of the docs."""

import argparse
import importlib.metadata
import sys
from pathlib import Path

import kernels
import torch

from . import attention, report, sampling, timing

ROOT = Path(__file__).resolve().parent.parent
SUITES = {
    suite.__name__: suite
    for suite in (attention.prefill, attention.paged, attention.merge, sampling.sampling, sampling.sampling_variants)
}


def describe_machine() -> str:
    parts = [torch.cuda.get_device_name(), f"torch {torch.__version__}", f"cuDNN {torch.backends.cudnn.version()}"]
    for name, package in ("Triton", "triton"), ("FlashInfer", "flashinfer-python"), ("SGLang", "sglang"):
        parts += [f"{name} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the output of `make build`")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "benchmarks", help="where the results go")
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]}: choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU, and torch sees none")

    ops = kernels.get_local_kernel(args.build)
    for name in args.suites or SUITES:
        torch.manual_seed(0)
        results = []
        for workload in SUITES[name](ops):
            print(f"{name}: {workload.name}", file=sys.stderr, flush=True)
            results.append(timing.measure(workload))
        print(report.table(results), flush=True)
        report.write(args.out, name, SUITES[name].__doc__ or name, describe_machine(), results)


if __name__ == "__main__":
    main()
