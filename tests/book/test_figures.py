"""The geometry of the figures matches the values that they plot."""

import math
from xml.etree.ElementTree import fromstring

import pytest

import loss
from docs.bookbuild import figures, svg

LABELS = {"x_label": "x", "y_label": "y", "caption": "caption"}


def parse_svg(figure):
    return fromstring(figure[figure.index("<svg") : figure.index("</svg>") + 6])


def get_attributes(root, path, attribute):
    return [float(shape.get(attribute)) for shape in root.findall(path)]


def test_the_padding_figure_shows_the_pads_at_about_zero():
    rows, targets = loss.shift_pairs(*loss.dataset())
    losses = list(map(loss.token_loss, rows, targets, strict=True))
    pad_positions = [t for t, target in enumerate(targets) if target == loss.PAD_ID]
    root = parse_svg(
        figures.draw_position_chart(
            losses, pad_positions, names=("a", "b"), note="zero", **LABELS
        )
    )
    heights = get_attributes(root, "rect", "height")
    scale = max(heights) / max(losses)
    assert heights == pytest.approx([scale * x for x in losses], abs=0.1)
    assert max(heights[t] for t in pad_positions) < max(heights) / 50

    # Each pad can still be seen, as a dot on the axis, with the note above it.
    lefts, dot_xs = (
        get_attributes(root, "rect", "x"),
        get_attributes(root, "circle", "cx"),
    )
    assert [sum(left < x for left in lefts) - 1 for x in dot_xs] == pad_positions
    dot_ys = get_attributes(root, "circle", "cy")
    assert dot_ys == pytest.approx([svg.BOTTOM] * len(pad_positions), abs=3)
    (note,) = root.findall("text[.='zero']")
    assert dot_xs[0] < float(note.get("x")) < dot_xs[-1]
    assert 0 < min(dot_ys) - float(note.get("y")) < 20


def test_a_marked_position_is_drawn_at_its_value():
    root = parse_svg(
        figures.draw_position_chart([1, 4, 2], [1], names=("a", "b"), **LABELS)
    )
    assert get_attributes(root, "circle", "cy") == [
        get_attributes(root, "rect", "y")[1]
    ]


def test_bars_start_at_the_baseline():
    bars = [figures.Bar("a", 1.5), figures.Bar("b", 2.0), figures.Bar("c", 0.5)]
    root = parse_svg(figures.draw_bar_chart(bars, x_label="x", caption="c", baseline=1))
    (a, b, c), widths = (
        get_attributes(root, "rect", "x"),
        get_attributes(root, "rect", "width"),
    )
    assert widths == pytest.approx([widths[0], 2 * widths[0], widths[0]], abs=0.2)
    assert a == b == pytest.approx(c + widths[2], abs=0.2)


def test_a_line_ends_in_a_cross_where_it_stops_being_finite():
    points = [(0, 0.0), (1, -1.0), (2, -math.inf)]
    root = parse_svg(figures.draw_line_chart({"a": points}, **LABELS))
    assert len(root.find("polyline").get("points").split()) == 2
    assert len(root.findall("line[@class='cross c0']")) == 2


def test_labels_are_escaped():
    markup = '<b a="&">'
    figure = figures.draw_bar_chart(
        [figures.Bar(markup, 1)], x_label=markup, caption=markup
    )
    assert markup not in figure
    assert list(parse_svg(figure).itertext()).count(markup) == 2
