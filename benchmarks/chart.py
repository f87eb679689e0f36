"""A bar chart of ratios, as SVG."""

from collections.abc import Mapping, Sequence
from html import escape
from math import log

_COLOURS = ("#1f6feb", "#d4760a")
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 720, 80, 70, 62, 16, 12
_TICKS = (0.1, 0.25, 0.5, 1, 2, 4, 10, 25, 50, 100)


def ratio_chart(title: str, series: Sequence[str], groups: Mapping[str, Mapping[str, float]]) -> str:
    """Bars grow from 1x on a logarithmic scale, so a loss points left. `groups` holds ratios by series."""
    ratios = [ratio for group in groups.values() for ratio in group.values()]
    lowest, highest = min(0.8, *ratios), max(2.0, *ratios)
    pitch = len(series) * _BAR + _GAP
    bottom = _TOP + len(groups) * pitch

    def x(ratio: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * log(ratio / lowest) / log(highest / lowest), 1)

    parts = [_box(0, 0, _WIDTH, bottom + 28, "#fff"), _text(_LEFT, 20, title, 'font-weight="bold"')]
    for tick in (tick for tick in _TICKS if lowest <= tick <= highest):
        parts.append(_box(x(tick) - 0.5, _TOP - 6, 1, bottom - _TOP + 6, "#222" if tick == 1 else "#ddd"))
        parts.append(_text(x(tick), bottom + 16, f"{tick:g}x", 'text-anchor="middle"'))
    for place, name in enumerate(series):
        left = _LEFT + 280 * place
        parts += [_box(left, 32, 12, 12, _COLOURS[place]), _text(left + 18, 43, name)]
    for row, (label, group) in enumerate(groups.items()):
        top = _TOP + row * pitch
        parts.append(_text(_LEFT - 10, top + (pitch - _GAP) / 2 + 3, label, 'text-anchor="end"'))
        for name, ratio in group.items():
            place = series.index(name)
            start, end = sorted((x(1), x(ratio)))
            parts.append(_box(start, top + place * _BAR, round(end - start, 1), _BAR - 2, _COLOURS[place]))
            parts.append(_text(end + 5, top + place * _BAR + 12, f"{ratio:.2f}x"))
    frame = f'viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" {frame}>', *parts, "</svg>\n"]
    )


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'
