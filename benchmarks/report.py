"""Writes a suite's results as a Markdown table and a plot."""

from pathlib import Path
from typing import NamedTuple

from .timing import OURS, Result, ceilings

WIN_COLOUR = "#2a7ab9"
LOSS_COLOUR = "#d9822b"


class BestPeer(NamedTuple):
    name: str
    ratio: float  # its time over ours


def best_peer(result: Result) -> BestPeer | None:
    peers = {name: time for name, time in result.times.items() if not name.startswith(OURS)}
    if not peers:
        return None
    name = min(peers, key=peers.__getitem__)
    return BestPeer(name, peers[name] / result.times[OURS])


def table(results: list[Result]) -> str:
    contenders = list(dict.fromkeys(name for result in results for name in result.times))
    has_ceiling = any(result.ceiling for result in results)
    heading = ["Workload", *(f"{name} (µs)" for name in contenders), "Our rate"]
    if has_ceiling:
        heading.append("Of the ceiling")
    heading.append("Best peer / ours")
    text = markdown([heading, *(_row(result, contenders, has_ceiling) for result in results)])

    reasons = dict.fromkeys(reason for result in results for reason in result.absent.items())
    if reasons:
        text += "\n" + "".join(f"- {name} has no time: {why}\n" for name, why in reasons)
    if has_ceiling:
        flops, nbytes = ceilings()
        text += f"\nCeilings in this run: {flops / 1e6:,.0f} TFLOP/s and {nbytes / 1e3:,.0f} GB/s.\n"
    return text


def _row(result: Result, contenders: list[str], has_ceiling: bool) -> list[str]:
    row = [result.name]
    for name in contenders:
        row.append(f"{result.times[name]:,.1f}" if name in result.times else "")
    if result.flops:
        rate = result.flops / result.times[OURS]
        row.append(f"{rate / 1e6:,.0f} TFLOP/s")
    else:
        rate = result.nbytes / result.times[OURS]
        row.append(f"{rate / 1e3:,.0f} GB/s")
    if has_ceiling:
        row.append(f"{rate / result.ceiling:.0%}")
    best = best_peer(result)
    row.append(f"**{best.ratio:.2f}**" if best else "")
    return row


def markdown(lines: list[list[str]]) -> str:
    """A heading and its rows. All columns but the first are aligned right."""
    heading, *rows = lines
    rule = ["---"] + ["--:"] * (len(heading) - 1)
    return "".join(f"| {' | '.join(line)} |\n" for line in (heading, rule, *rows))


def plot(title: str, results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    peers = {result.name: best for result in results if (best := best_peer(result))}
    ratios = [peer.ratio for peer in peers.values()]
    colours = [WIN_COLOUR if ratio >= 1 else LOSS_COLOUR for ratio in ratios]
    labels = [f"{peer.ratio:.2f} ({peer.name})" for peer in peers.values()]

    figure = Figure(figsize=(7.5, 1.1 + 0.3 * len(peers)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(peers), ratios, color=colours)
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlim=(0, 1.35 * max([1.0, *ratios])), xlabel="best peer's time over ours (higher is better)")
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def write(folder: Path, suite: str, title: str, machine: str, body: str) -> None:
    heading = f"# {title}\n\n`make bench ARGS={suite}` on {machine}. [Method and workloads](../benchmarks.md).\n\n"
    (folder / f"{suite}.md").write_text(heading + body, encoding="utf-8")
