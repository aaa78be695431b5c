"""The peers' rows as one picture."""

from matplotlib.figure import Figure

from benchmarks.harness import show_seconds

COLOURS = {"shmarray": "#0b6bcb", "limit": "#d5d9de"}


def draw(rows, machine, path):
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    figure.suptitle(f"Time for each operation; shorter is better\n{machine}", fontsize=11)
    for axes, (title, medians) in zip(figure.subplots(3, 3).flat, rows.items(), strict=True):
        labels = sorted(medians, key=medians.get, reverse=True)
        bars = axes.barh(
            labels, [medians[k] for k in labels], color=[COLOURS.get(k.partition(",")[0], "#8a939e") for k in labels]
        )
        axes.bar_label(bars, [show_seconds(medians[label]) for label in labels], padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.25 * max(medians.values())))
        axes.set_title(title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=80)
