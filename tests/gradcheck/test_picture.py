from xml.etree import ElementTree

import numpy as np
from gradient_rules import SIGNED, X
from rule_ops import check_rule

import gradtape as gt

SVG = "{http://www.w3.org/2000/svg}"
RED = "#d7191c"


def test_right_dots_lie_on_the_diagonal():
    page = ElementTree.fromstring(gt.check_gradient(np.sin, X)._repr_html_())
    dots = list(page.iter(SVG + "circle"))
    assert len(dots) == X.size
    assert {round(float(dot.get("cx")) + float(dot.get("cy"))) for dot in dots} == {150}


def test_wrong_elements_are_red_among_the_dots_and_in_both_jacobians():
    page = ElementTree.fromstring(check_rule(np.abs, lambda g, x: g, SIGNED)._repr_html_())
    assert [dot.get("fill") == RED for dot in page.iter(SVG + "circle")] == list(SIGNED < 0)
    assert sum(cell.get("stroke") == RED for cell in page.iter(SVG + "rect")) == 2 * 3


def test_nans_can_be_drawn():
    html = check_rule(np.sin, lambda g, x: g * np.nan, X)._repr_html_()
    assert '="nan"' not in html
    assert len(list(ElementTree.fromstring(html).iter(SVG + "circle"))) == X.size


def test_users_text_stays_text():
    def f(params):
        return -gt.stop_gradient(params["<script>"])

    html = gt.check_gradient(f, {"<script>": X}, raise_on_failure=False)._repr_html_()
    assert "<script>" in ElementTree.fromstring(html).find("pre").text
