"""The README's chart: batchkit's speed on each job, as a ratio to a peer at its best."""

from collections.abc import Mapping


def draw(ratios: Mapping[tuple[str, str], float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.27 * len(ratios)), layout="constrained")
    figure.suptitle("Rows a second with default settings, as a ratio to the peer's best", size=11)
    axes = figure.subplots()
    ranked = sorted(ratios.items(), key=lambda item: item[1])
    bars = axes.barh(
        [f"{job}, against {peer}" for (job, peer), _ in ranked],
        [ratio - 1 for _, ratio in ranked],
        left=1,
        color=["#1f6feb" if ratio >= 1 else "#9aa4ae" for _, ratio in ranked],
    )
    labels = [f"{r:.{(r < 1) + (r < 10)}f}\N{MULTIPLICATION SIGN}" for _, r in ranked]
    axes.bar_label(bars, labels, padding=3, size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(ranked[0][1], 1) / 3, ranked[-1][1] * 2))
    axes.margins(y=0.02)
    axes.tick_params(left=False, labelsize=9)
    axes.xaxis.set_visible(False)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
