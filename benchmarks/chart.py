"""The README's chart: each library's fastest setting with two worker processes."""

from collections.abc import Mapping, Sequence

from .race import Result


def draw(panels: Mapping[str, Sequence[Result]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(panels), 2.2), layout="constrained")
    figure.suptitle("Batches a second, with two worker processes", fontsize=11)
    for axes, (title, results) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items()
    ):
        best: dict[str, float] = {}
        for result in results:
            library = result.contender.name.partition(",")[0]
            best[library] = max(best.get(library, 0), result.rate)
        colours = ["#1f6feb" if library == "batchkit" else "#9aa4ae" for library in best]
        axes.bar_label(
            axes.barh(list(best), best.values(), color=colours), fmt="{:,.0f}", padding=3
        )
        axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(best.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
