"""Plots the curves that fine-tuning runs logged.

python tools/learning_curves.py OUT.png "LABEL=RUN.tensorboard" ...
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CURVES = {
    "value": ("Value of the explored plans", 1),
    "failure_rate": ("Episodes that fail while exploring, %", 100),
    "drift": ("Drift from the pretrained planner", 1),
}
BINS = 12


def main():
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes = figure.subplots(1, len(CURVES))
    for number, run in enumerate(sys.argv[2:]):
        label, folder = run.split("=", 1)
        events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
        for plot, (name, (title, scale)) in zip(axes, CURVES.items(), strict=True):
            if name in events.Tags()["scalars"]:
                points = np.array([(event.step / 1000, scale * event.value) for event in events.Scalars(name)])
                means = [part.mean(0) for part in np.array_split(points, min(BINS, len(points)))]
                plot.plot(*np.transpose(means), label=label, color=f"C{number}")
            plot.set(title=title, xlabel="Thousand steps")
            plot.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(sys.argv[1], dpi=90)


if __name__ == "__main__":
    main()
