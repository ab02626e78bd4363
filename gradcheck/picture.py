"""Analytic against numeric, drawn as inline SVG for notebooks."""

from __future__ import annotations

from dataclasses import dataclass, field
from html import escape

import numpy as np

from gradtape.gradcheck.line import Floats, Mask

_SIDE = 150  # of each panel, in pixels
_GAP = 26
_BLUE, _ORANGE, _RED, _GREY = "#2166ac", "#e08214", "#d7191c", "#888"


@dataclass
class Picture:
    """Points (analytic, numeric, agree), and for a small failure the two Jacobians."""

    points: list[tuple[float, float, bool]] = field(default_factory=list)
    jacobians: tuple[Floats, Floats, Mask] | None = None  # analytic, numeric, which are wrong

    def html(self, text: str) -> str:
        """Return `text`, escaped, above the picture."""
        return f"<div><pre>{escape(text)}</pre>{self.svg()}</div>"

    def svg(self) -> str:
        """Return the picture, or an empty string if nothing was measured."""
        panels = [("analytic ↑ against numeric →", _scatter(self.points))] if self.points else []
        if self.jacobians is not None:
            analytic, numeric, wrong = self.jacobians
            limit = _largest(np.array([analytic, numeric]))
            panels.append(("analytic Jacobian", _grid(analytic, limit, wrong)))
            panels.append(("numeric Jacobian", _grid(numeric, limit, wrong)))
        if not panels:
            return ""
        groups = "".join(
            f'<g transform="translate({_GAP / 2 + i * (_SIDE + _GAP)},{_GAP})">'
            f'<text x="{_SIDE / 2}" y="-9" text-anchor="middle" fill="currentColor">{title}</text>'
            f'<rect width="{_SIDE}" height="{_SIDE}" fill="white" stroke="{_GREY}"/>{marks}</g>'
            for i, (title, marks) in enumerate(panels)
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" font-family="sans-serif" '
            f'font-size="11" width="{len(panels) * (_SIDE + _GAP)}" height="{_SIDE + 1.5 * _GAP}">'
            f"{groups}</svg>"
        )


def _largest(values: Floats) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0.0)) or 1.0


def _scatter(points: list[tuple[float, float, bool]]) -> str:
    """Draw a dot for each comparison. A right rule's dots lie on the diagonal."""
    values = np.array([point[:2] for point in points])
    offsets = np.nan_to_num(values / _largest(values), nan=1, posinf=1, neginf=-1) * 0.45 * _SIDE
    marks = [f'<path d="M0 {_SIDE}L{_SIDE} 0" stroke="{_GREY}" stroke-dasharray="3"/>']
    for (analytic, numeric, agree), (up, across) in zip(points, offsets, strict=True):
        marks.append(
            f'<circle cx="{_SIDE / 2 + across:.1f}" cy="{_SIDE / 2 - up:.1f}" r="3" '
            f'fill="{_BLUE if agree else _RED}" fill-opacity="0.75">'
            f"<title>analytic {analytic:.8g}, numeric {numeric:.8g}</title></circle>"
        )
    return "".join(marks)


def _grid(matrix: Floats, limit: float, wrong: Mask) -> str:
    """Shade each entry by size, blue if positive and orange if negative; outline wrong ones."""
    height, width = _SIDE / matrix.shape[0], _SIDE / matrix.shape[1]
    marks = []
    for row, column in np.argwhere((matrix != 0) | wrong):
        value = matrix[row, column]
        colour = _GREY if np.isnan(value) else _BLUE if value > 0 else _ORANGE
        depth = np.fmin(np.sqrt(abs(value) / limit), 1.0)
        outline = f' stroke="{_RED}"' if wrong[row, column] else ""
        marks.append(
            f'<rect x="{column * width:.1f}" y="{row * height:.1f}" width="{width:.1f}" '
            f'height="{height:.1f}" fill="{colour}" fill-opacity="{depth:.2f}"{outline}>'
            f"<title>output {row}, input {column}: {value:.8g}</title></rect>"
        )
    return "".join(marks)
