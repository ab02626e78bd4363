"""The stepper page: as text, and driven in headless Chromium."""

import os
import shutil

import numpy as np
import pytest

import gradtape as gt

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
OFFLINE = ["background-networking", "component-update", "sync", "quic", "gpu"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing(f"These tests need one of {BROWSERS} on the PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in OFFLINE]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. The test fails if a script does, or if anything else is fetched."""
    tab = browser.new_page(viewport={"width": 1280, "height": 720}, reduced_motion="reduce")
    path, trouble = tmp_path / "tape.html", []
    tab.on("pageerror", trouble.append)
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    yield open_page
    tab.close()
    assert trouble == []


def small(name=None):
    a, b = gt.Variable(2.0, name=name), gt.Variable(-3.0)
    with gt.GradientTape(debug=True) as tape:
        c = a * b
        d = c + a
    return tape, d, [a, b]


def chain(length, debug=True):
    w, h = gt.Variable(np.full((2, 2), 0.5)), gt.constant([1.0, 3.0])
    with gt.GradientTape(debug=debug) as tape:
        for _ in range(length):
            h = h @ w
    return tape, h, w


def html_of(tape, target, sources, **options):
    return tape.visualize(target, sources, **options).html


def cards(tab):
    """The value and gradient on each card, by name."""
    read = "all => all.map(card => [...card.querySelectorAll('b, .slot')].map(x => x.textContent))"
    return {name: tuple(slots) for name, *slots in tab.eval_on_selector_all(".card", read)}


def test_the_page_is_written_and_leaves_the_tape_usable(tmp_path):
    tape, h, w = chain(2, debug=False)
    page = tape.visualize(h, w, tmp_path / "tape.html")
    assert (tmp_path / "tape.html").read_text(encoding="utf-8") == page.html
    assert "://" not in page.html
    assert tape.gradient(h, w).tolist() == [[3, 3], [5, 5]]


def test_the_page_holds_no_folder_names():
    html = html_of(*small())
    assert "test_page.py" in html
    assert os.path.dirname(__file__) not in html


def test_a_tape_that_kept_too_little_blames_no_op():
    x = gt.Variable(-np.ones(20_000))
    with gt.GradientTape() as tape, np.errstate(all="ignore"):
        y = np.sum(np.sqrt(x) + 1)
    html = tape.visualize(y, x).html
    assert "y is not finite. Record with debug=True" in html
    assert "made NaN" not in html


def test_a_long_tape_is_refused_with_a_way_to_show_a_part():
    tape, h, w = chain(1200, debug=False)
    with pytest.raises(ValueError, match=r"1200 records.*records=range\(1100, 1200\)"):
        tape.visualize(h, w)
    assert "of which this page shows 100" in html_of(tape, h, w, records=range(1100, 1200))


@pytest.mark.parametrize(("records", "error"), [(range(5, 9), ValueError), (1, TypeError)])
def test_a_bad_part_is_refused(records, error):
    with pytest.raises(error, match="visualize got records="):
        html_of(*small(), records=records)


def test_values_flow_forward_and_gradients_back(show):
    tab = show(html_of(*small()))
    assert cards(tab) == {"a": ("2", ""), "b": ("-3", ""), "c": ("", ""), "d": ("", "")}
    tab.click("#step")
    assert cards(tab)["c"] == ("-6", "")
    for _ in range(3):
        tab.keyboard.press("ArrowRight")
    assert cards(tab) == {"a": ("2", "1"), "b": ("-3", ""), "c": ("-6", "1"), "d": ("-4", "1")}
    tab.keyboard.press("ArrowRight")
    assert (cards(tab)["a"], cards(tab)["b"]) == (("2", "-2"), ("-3", "2"))
    assert tab.inner_text("#heading") == "c = Multiply(a, b)"
    assert tab.inner_text("#line").endswith("c = a * b")
    assert "lambda grad, y: grad * y" in tab.inner_text("#rule")
    assert "∇a += ∇c * b = 1 * (-3)" in tab.inner_text("#groups")
    assert "a is used more than once" in tab.inner_text("#notes")
    assert tab.locator("#edges .flow").count() == 2
    tab.click("#back")
    assert cards(tab)["a"] == ("2", "1")
    tab.keyboard.press("ArrowLeft")
    assert cards(tab)["a"] == ("2", "")


def test_play_runs_to_the_end_and_can_be_paused(show):
    tab = show(html_of(*small()))
    tab.clock.install(time=0)
    tab.clock.pause_at(60)
    tab.click("#play")
    tab.clock.run_for(1500)
    tab.keyboard.press("Space")
    tab.clock.run_for(20_000)
    assert tab.inner_text("#count") == "2 / 6"
    tab.keyboard.press("Space")
    tab.clock.run_for(20_000)
    assert (tab.inner_text("#count"), tab.inner_text("#play")) == ("6 / 6", "Play")


def test_a_click_on_a_card_goes_to_its_step(show):
    tab = show(html_of(*small()))
    tab.click(".card:has(b:text-is('d'))")
    assert tab.text_content("#phase") == "forward #1"
    tab.keyboard.press("b")
    tab.click(".card:has(b:text-is('c'))")
    assert tab.text_content("#phase") == "backward #0"


def test_names_stay_text(show):
    name = "</script><img src=x onerror=console.log(1)><!-- $story \"'&amp;"
    tab = show(html_of(*small(name)))
    tab.keyboard.press("End")
    assert cards(tab)[name] == ("2", "-2")
    assert tab.locator("img").count() == 0


def test_it_works_inline_in_a_notebook(show):
    tape, target, sources = small('"><i>')
    frame = show(tape.visualize(target, sources)._repr_html_()).frames[1]
    frame.click("#step")
    assert frame.inner_text("#heading") == 'c = Multiply("><i>, b)'


def test_both_themes_have_strong_contrast(show):
    def lightness(selector, role):
        colour = tab.eval_on_selector(selector, f"x => getComputedStyle(x).{role}")
        channels = np.array(colour[4:-1].split(","), float) / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    tab = show(html_of(*small()))
    papers = []
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        papers.append(paper := lightness("body", "backgroundColor"))
        for selector in ("h1", ".card .title", ".slot.value", ".slot.grad"):
            ink = lightness(selector, "color")
            assert max(ink / paper, paper / ink) > 4.5
    assert papers[0] > 10 * papers[1]
    tab.keyboard.press("t")
    assert lightness("body", "backgroundColor") == papers[0]


def test_at_500_ops_the_current_step_is_in_view_and_legible(show):
    tab = show(html_of(*chain(500)))
    view = tab.locator("#view").bounding_box()
    for position in (1, 250, 700, 1001):
        tab.fill("#slider", str(position))
        card = tab.locator(".card.current").bounding_box()
        assert card["width"] > 100
        assert 0 <= card["x"] <= view["width"] - card["width"]
        assert view["y"] <= card["y"] <= view["y"] + view["height"] - card["height"]


@pytest.mark.parametrize("records", [None, slice(1, 2), range(2, 3)])
def test_any_part_ends_in_the_gradient_of_the_whole_tape(show, records):
    tape, h, w = chain(3)
    tab = show(html_of(tape, h, w, records=records))
    tab.keyboard.press("End")
    shown = tab.locator("#groups .grid div").all_inner_texts()
    assert list(map(float, shown)) == tape.gradient(h, w).numpy().ravel().tolist()


def test_a_nan_is_pointed_out_with_the_kink_and_the_discarded_element(show):
    x = gt.Variable([0.0, 4.0])
    with gt.GradientTape(debug=True) as tape, np.errstate(all="ignore"):
        y = np.where(x > 0, np.log(x), 0) + np.sqrt(abs(x))
    tab = show(html_of(tape, y, x))
    assert "The gradient rule of Sqrt made an infinity" in tab.inner_text("#notes")
    notes = ""
    while tab.is_enabled("#step"):
        tab.keyboard.press("ArrowRight")
        notes += tab.inner_text("#notes")
    assert "Kink: 1 element" in notes
    assert "discards 1 element" in notes
    assert "Sqrt" in tab.inner_text(".card.fault")


def awkward(debug):
    z, empty = gt.Variable([1 + 2e-9j, -3j]), gt.Variable(np.zeros((0, 3), np.float16))
    big, unused = gt.Variable(np.ones((2, 30, 30), np.float32)), gt.Variable(1.0)
    with gt.GradientTape(debug=debug) as tape:
        y = abs(z * z).sum() + empty.sum() + (big + 1)[[0, 0]].mean()
    return tape, {"y": y, "again": y}, [z, empty, big, unused]


def nothing(debug):
    with gt.GradientTape(debug=debug) as tape:
        pass
    return tape, gt.constant(1.0), gt.Variable(1.0)


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("record", [awkward, nothing])
def test_every_frame_draws_for_awkward_tapes(show, record, debug):
    tab = show(html_of(*record(debug)))
    for key in ["ArrowRight"] * int(tab.get_attribute("#slider", "max")) + ["f", "+", "-"]:
        tab.keyboard.press(key)
    assert "has no path to the target" in tab.inner_text("#notes")
