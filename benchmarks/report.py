"""Writes a suite's results as a Markdown table and a plot."""

from pathlib import Path

from .timing import OURS, Result, ceilings


def best_peer(result: Result) -> tuple[str, float] | None:
    """The fastest peer, and its time over ours."""
    peers = {name: time for name, time in result.times.items() if not name.startswith(OURS)}
    if not peers:
        return None
    name = min(peers, key=peers.__getitem__)
    return name, peers[name] / result.times[OURS]


def table(results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.times))
    has_ceiling = any(result.ceiling for result in results)
    rates = ["Our rate", "Of the ceiling"][: 1 + has_ceiling]
    lines = [["Workload", *(f"{name} (µs)" for name in names), *rates, "Best peer / ours"]]
    for result in results:
        ours, best = result.times[OURS], best_peer(result)
        rate = (
            f"{result.flops / ours / 1e6:,.0f} TFLOP/s" if result.flops else f"{result.nbytes / ours / 1e3:,.0f} GB/s"
        )
        times = [f"{result.times[name]:,.1f}" if name in result.times else "" for name in names]
        share = [f"{(result.flops or result.nbytes) / ours / result.ceiling:.0%}"] if has_ceiling else []
        lines.append([result.name, *times, rate, *share, f"**{best[1]:.2f}**" if best else ""])
    absent = dict.fromkeys(
        f"\n- {name} has no time: {why}" for result in results for name, why in result.absent.items()
    )
    flops, nbytes = ceilings()
    note = f"\nCeilings in this run: {flops / 1e6:,.0f} TFLOP/s and {nbytes / 1e3:,.0f} GB/s.\n" * has_ceiling
    return markdown(lines) + "".join(absent) + "\n" * bool(absent) + note


def markdown(lines: list[list[str]]) -> str:
    """A heading and its rows. All columns but the first are aligned right."""
    rule = ["---", *["--:"] * (len(lines[0]) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], rule, *lines[1:]))


def plot(title: str, results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(result.name, *best) for result in results if (best := best_peer(result))]
    figure = Figure(figsize=(7.5, 1.1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for _, _, ratio in rows]
    bars = axes.barh([name for name, _, _ in rows], ratios, color=["#2a7ab9" if x >= 1 else "#d9822b" for x in ratios])
    axes.bar_label(bars, [f"{ratio:.2f} ({peer})" for _, peer, ratio in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlim=(0, 1.35 * max([1.0, *ratios])), xlabel="best peer's time over ours (higher is better)")
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def write(folder: Path, suite: str, title: str, machine: str, body: str) -> None:
    heading = f"# {title}\n\n`make bench ARGS={suite}` on {machine}. [Method and workloads](../benchmarks.md).\n\n"
    (folder / f"{suite}.md").write_text(heading + body, encoding="utf-8")
