"""The charts of the report, each returned as the text of an SVG image.

The names in legends are the only text from the user that a chart contains.
"""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from fsa_train.evaluation.analysis import ConfidenceBin, OraclePoint

# The losses per frame, by the name of the curve and then by epoch.
type TrainingCurves = Mapping[str, Mapping[int, float]]

_LINE_COLOR = "#2463a8"
_MAX_LINES = 10  # This is the length of matplotlib's default colour cycle.
_MAX_LEGEND_ROWS = 5


def _make_axes(x_label: str, y_label: str, size_inches: tuple[float, float] = (4.6, 3.1)) -> Axes:
    axes = Figure(figsize=size_inches, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    return axes


def _render_svg(axes: Axes) -> str:
    output = io.StringIO()
    # The date is omitted so that the image does not depend on when it was rendered.
    axes.figure.savefig(output, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return output.getvalue()


def _set_literal_text(legend: Legend) -> None:
    """Keep matplotlib from parsing a name that contains dollar signs as a formula."""
    for text in legend.get_texts():
        text.set_parse_math(False)


def plot_training_curves(curves: TrainingCurves) -> str:
    """Plot each loss against the epoch, on a log scale if the values span more than a decade."""
    axes = _make_axes("epoch", "loss per frame")
    lines = []
    for curve in curves.values():
        epochs = sorted(curve)
        lines += axes.plot(epochs, [curve[epoch] for epoch in epochs], marker=".")
    _set_literal_text(axes.legend(lines, list(curves), frameon=False))
    losses = [loss for curve in curves.values() for loss in curve.values()]
    if min(losses) > 0 and max(losses) > 10 * min(losses):
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_svg(axes)


def plot_frame_values(values: np.ndarray, names: Sequence[str], frame_shift: float) -> str:
    """Plot the values of each frame against time.

    Args:
        values: (T, K) The values. Only the first 10 columns are plotted.
        names: The K names for the legend.
        frame_shift: The duration of a frame, in seconds.
    """
    axes = _make_axes("seconds", "", (9.6, 1.9))
    frame_centers = frame_shift * (0.5 + np.arange(len(values)))
    lines = axes.plot(frame_centers, values[:, :_MAX_LINES])
    legend = axes.legend(
        lines,
        names[:_MAX_LINES],
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(lines) / _MAX_LEGEND_ROWS),
    )
    _set_literal_text(legend)
    axes.set_xlim(0, frame_shift * max(len(values), 1))
    return _render_svg(axes)


def plot_oracle_curve(points: Sequence[OraclePoint]) -> str:
    """Plot the oracle WER against the lattice density, for `points` in order of increasing beam."""
    axes = _make_axes("lattice density", "oracle WER (%)")
    densities = [point.density for point in points]
    oracle_wers = [point.wer for point in points]
    axes.plot(densities, oracle_wers, marker="o", color=_LINE_COLOR)
    if densities[-1] > 10 * densities[0] > 0:
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.set_ylim(0, 1.1 * max(1, oracle_wers[0]))
    return _render_svg(axes)


def plot_calibration(bins: Sequence[ConfidenceBin]) -> str:
    """Plot a reliability diagram: each bin's accuracy against its mean word confidence."""
    axes = _make_axes("word confidence", "fraction of words correct")
    axes.plot([0, 1], [0, 1], linestyle="--", color="#999")
    confidences = [confidence_bin.confidence for confidence_bin in bins]
    accuracies = [confidence_bin.accuracy for confidence_bin in bins]
    axes.plot(confidences, accuracies, marker="o", color=_LINE_COLOR)
    for word_count, confidence, accuracy in bins:
        axes.annotate(
            str(word_count),
            (confidence, accuracy),
            xytext=(4, -11),
            textcoords="offset points",
            fontsize=8,
        )
    axes.set(xlim=(0, 1.1), ylim=(-0.1, 1.05))
    return _render_svg(axes)
