"""Turn the stored results into the manual's benchmarks page and its chart. `python -m benchmarks.report`"""

import json

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, ROOT, Row

ORDER = (
    "resume",
    "meta_init",
    "pretrained",
    "compile",
    "export",
    "export_overhead",
    "quantization",
    "encoding",
    "generation",
    "decoding",
    "aoti",
    "sharding",
)
INTRODUCTION = """\
# Benchmarks

`make bench` measures everything here and rewrites this page. Each figure stands beside a peer measured in the same run;
lower is better. Where there are rounds, the sides take turns, a figure is their median, and the spread is the lowest
and the highest ratio of one round. Rows without a spread are measured once. All of it ran on the CPU; see
[GPUs](gpu.md).

![Each figure as a ratio to its peer, with its target](benchmarks.svg)
"""


def table(rows: list[Row]) -> str:
    lines = ["| | Ours | Peer | Ratio | Spread | Target |", "|---|---|---|---|---|---|"]
    for row in rows:
        peer, ratio = (f"{row.peer:.4g} {row.unit}, {row.peer_name}", f"{row.figure:.2f}") if row.peer else ("", "")
        target = "" if row.target is None else f"{row.target:g}" if row.peer else f"{row.target:g} {row.unit}"
        target += {None: "", True: ", met", False: ", **missed**"}[row.met]
        spread = "{:.2f} to {:.2f}".format(*row.spread) if row.spread else ""
        lines.append(f"| {row.name} | {row.ours:.4g} {row.unit} | {peer} | {ratio} | {spread} | {target} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    bars = axes.barh(places, [row.figure for row in rows], color=["#3b7dbd" if row.met else "#d1743a" for row in rows])
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=8)
    axes.scatter([row.target for row in rows], places, marker="|", s=150, color="black", label="target", zorder=3)
    axes.set_yticks(places, [row.name for row in rows], fontsize=8)
    axes.set(xlabel="ours / peer (orange: target missed)", ylim=(len(rows) - 0.4, -0.6))
    axes.legend(loc="upper right")
    return figure


def main() -> None:
    results = [json.loads((RESULTS / f"{name}.json").read_text()) for name in ORDER]
    machines = dict.fromkeys(result["machine"] for result in results)
    sections, charted = [INTRODUCTION, f"Measured on: {'; and '.join(machines)}.\n"], []
    for result in results:
        rows = [Row(**row) for row in result["rows"]]
        sections.append(f"## {result['title']}\n\n{result['method'].strip()}\n\n{table(rows)}\n")
        charted += [row for row in rows if row.peer and row.target and row.target < 2]  # not the scaling with size
    (ROOT / "docs/benchmarks.md").write_text("\n".join(sections))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        chart(charted).savefig(ROOT / "docs/benchmarks.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
