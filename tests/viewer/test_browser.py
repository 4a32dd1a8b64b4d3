"""The page in real Chromium: its pixels and its controls. No test may cause a request or an error in the console."""

import io

import numpy as np
import pytest
from PIL import Image

from expt.viewer.page import class_colours
from tests.needs import chromium
from tests.viewer.pages import AWKWARD, CLASSES, SURVEY, chunk, cloud_of, written

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
GROUND, BUILDING, WATER = class_colours(CLASSES)
RIGHT, WRONG, LOWEST, HIGHEST = "#b9c4cf", "#ff3d5a", "#46327e", "#fdf07a"
MIDDLE = 620, 300  # of the canvas, which is 600 pixels square


def scene(side=40.0):
    """Ground in the west and a higher roof in the east, whose northern half is taken for water."""
    x, y = (each.ravel() for each in np.meshgrid(*[np.linspace(-0.5, 0.5, 120)] * 2))
    labels = (x > 0).astype(int)
    predicted = np.where((x > 0) & (y > 0), 2, labels)
    colour = np.where(y[:, None] > 0, [1.0, 0, 1], [0, 1.0, 1])
    pos = SURVEY + side * np.stack([x, y, 0.1 * labels], axis=1)
    confidence = np.where(predicted == labels, 1, 0.4).astype(np.float32)
    return chunk(pos, labels, predicted, confidence, colour=colour, gps_time=3.1e8 + (y > 0))


class Tab:
    def __init__(self, page):
        self.page = page

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def pixels(self):
        self.settle()
        return np.asarray(Image.open(io.BytesIO(self.page.locator("canvas").screenshot())).convert("RGB"), int)[:560]

    def where(self, *colours):
        """For each colour, the (x, y) of its pixels. Shading must be off."""
        pixels = self.pixels()
        return [np.argwhere(abs(pixels - list(bytes.fromhex(c[1:]))).max(axis=2) < 3)[:, ::-1] for c in colours]

    def areas(self, *colours):
        return [len(each) for each in self.where(*colours)]

    def click(self, text, **options):
        self.page.locator("button", has=self.page.get_by_text(text, exact=True)).or_(
            self.page.get_by_role("button", name=text, exact=True)
        ).first.click(**options)

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.page.locator(selector).all_inner_texts()]

    def drag(self, x, y, **options):
        self.page.mouse.move(*MIDDLE)
        self.page.mouse.down(**options)
        self.page.mouse.move(MIDDLE[0] + x, MIDDLE[1] + y, steps=2)
        self.page.mouse.up(**options)

    def touch(self, before, after):
        session = self.page.context.new_cdp_session(self.page)
        for kind, places in ("touchStart", before), ("touchMove", after), ("touchEnd", []):
            points = [{"x": MIDDLE[0] + x, "y": MIDDLE[1], "id": at} for at, x in enumerate(places)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


@pytest.fixture(scope="module")
def launch():
    path = chromium()
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield lambda *flags: playwright.chromium.launch(executable_path=path, args=[*FLAGS, *flags])


@pytest.fixture(scope="module")
def browser(launch):
    with launch("--enable-unsafe-swiftshader") as browser:  # WebGL without a GPU
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    contexts, problems = [], []

    def show(*clouds, browser=browser, **options):
        address = written(tmp_path / f"{len(contexts)}.html", *clouds, **options).as_uri()
        contexts.append(browser.new_context(viewport={"width": 920, "height": 600}, offline=True, has_touch=True))
        tab = Tab(page := contexts[-1].new_page())
        page.set_default_timeout(120_000)
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("console", lambda said: "GPU stall" in said.text or problems.append(said.text))  # from screenshots
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(address)
        tab.settle()
        page.uncheck("#shading")
        return tab

    yield show
    for context in contexts:
        context.close()
    assert problems == []


def test_each_mode_colours_the_right_points(show):
    tab = show(cloud_of(scene()))
    assert tab.texts("#modes button") == ["Prediction", "Label", "Error", "Confidence", "Height", "Colour"]
    assert tab.texts("#scores div") == ["Accuracy 75.0%", "mIoU 50.0%"]
    assert tab.texts("#points") == ["All 14,400 points are drawn."]
    ground, building, water = tab.where(GROUND, BUILDING, WATER)
    assert min(map(len, (ground, building, water))) > 10_000
    assert ground[:, 0].mean() < building[:, 0].mean()  # east is to the right, and north is up: it is no mirror image
    assert water[:, 1].mean() < building[:, 1].mean()
    roof = len(building) + len(water)

    tab.click("Label")
    assert tab.areas(GROUND, BUILDING, WATER) == [len(ground), roof, 0]
    tab.click("Error")
    assert np.array_equal(tab.where(WRONG)[0], water)
    assert tab.texts("#outcomes button") == ["right 10,800", "wrong 3,600"]
    tab.click("Confidence")
    assert np.array_equal(tab.where(LOWEST)[0], water)
    tab.page.keyboard.press("5")
    assert tab.areas(LOWEST, HIGHEST) == [len(ground), roof]
    assert tab.texts("#ramp span") == ["2,100", "2,104"]
    tab.click("Colour")
    north, south = tab.areas("#ff00ff", "#00ffff")
    assert north + south == len(ground) + roof
    tab.page.select_option("#field", label="gps_time")
    assert tab.areas(HIGHEST, LOWEST) == [north, south]


def test_the_legend_counts_all_points_and_hides_classes(show):
    tab = show(cloud_of(scene(), limit=5_000))
    assert "Thinned evenly to 5,000 of 14,400 points" in tab.texts("#points")[0]
    assert tab.texts("#classes button") == ["ground 7,200 100.0%", "building 3,600 50.0%", "water 3,600 0.0%"]
    before = tab.areas(GROUND, BUILDING, WATER)
    tab.click("ground")
    assert tab.areas(GROUND, BUILDING, WATER) == pytest.approx([0, *before[1:]], rel=0.02)
    tab.click("Height")
    assert tab.areas(LOWEST) == [0]
    tab.click("Prediction")
    tab.click("water", modifiers=["Shift"])
    assert [area > 0 for area in tab.areas(GROUND, BUILDING, WATER)] == [False, False, True]
    tab.click("water", modifiers=["Shift"])
    assert tab.areas(GROUND, BUILDING, WATER) == before
    tab.click("Error")
    tab.click("right")
    assert [area > 0 for area in tab.areas(RIGHT, WRONG)] == [False, True]


def test_mouse_touch_and_keys_move_the_camera(show):
    tab = show(cloud_of(scene()))
    page, [first] = tab.page, tab.where(BUILDING)

    def after(action):
        """How far the roof's near half has moved to the right, and how much it has grown."""
        action()
        page.evaluate("new Promise(requestAnimationFrame)")  # wheels and fingers report once a frame
        [now] = tab.where(BUILDING)
        page.keyboard.press("r")
        return now[:, 0].mean() - first[:, 0].mean(), len(now) / len(first)

    for pan in lambda: tab.drag(-60, 0, button="right"), lambda: tab.touch([-50, 50], [-110, -10]):
        assert after(pan) == (pytest.approx(-65, abs=12), pytest.approx(1, abs=0.1))
    assert after(lambda: page.keyboard.press("Shift+ArrowLeft"))[0] == pytest.approx(-26, abs=6)
    half_turn = round(600 * np.pi / 4)
    for turn in lambda: tab.drag(-half_turn, 0), lambda: tab.touch([half_turn / 2], [-half_turn / 2]):
        assert after(turn)[0] < -150  # the east is now on the left
    assert after(lambda: [page.keyboard.press("ArrowDown") for _ in range(3)])[1] > 1.15  # seen more from above
    page.mouse.move(*MIDDLE)
    for out in lambda: page.mouse.wheel(0, 300), lambda: tab.touch([-100, 100], [-60, 60]):
        assert after(out)[1] == pytest.approx(0.35, abs=0.1)
    assert after(lambda: page.keyboard.press("-"))[1] == pytest.approx(0.67, abs=0.1)

    x, y = first.mean(axis=0)
    page.mouse.dblclick(320 + x, y)
    assert tab.where(BUILDING)[0].mean(axis=0) == pytest.approx([300, 300], abs=25)
    tab.click("Reset view")
    assert np.array_equal(tab.where(BUILDING)[0], first)


def test_point_size_and_shading(show):
    tab = show(cloud_of(scene()))
    flat, [area] = tab.pixels(), tab.areas(GROUND)
    tab.page.check("#shading")
    darker = (flat - tab.pixels()).sum(axis=2)
    assert (darker.min(), darker.max() > 100) == (0, True)
    tab.page.uncheck("#shading")
    tab.page.fill("#size", "-2")
    assert 0 < tab.areas(GROUND)[0] < area / 2


def test_a_small_thing_at_survey_coordinates_among_strays_fills_the_view(show):
    small = scene(side=0.4)  # less than one step of float32 there
    strays = chunk(
        SURVEY + np.array([[0, 0, 5_000], [0, 0, -300], -SURVEY]),
        *[np.zeros(3, int)] * 2,
        np.ones(3, np.float32),
        **{name: values[:3] for name, values in small.fields.items()},
    )
    tab = show(cloud_of(scene()), cloud_of(small, strays))
    expected = tab.areas(GROUND, BUILDING, WATER)
    tab.click("Next file")
    assert tab.texts("#points") == ["All 14,403 points are drawn."]
    assert tab.areas(GROUND, BUILDING, WATER) == pytest.approx(expected, rel=0.02)


def test_each_file_offers_what_it_has(show):
    whole = scene()
    classified = cloud_of(chunk(whole.pos), name="chair.off")
    classified.verdict = "chair", 0.875
    unlabelled = cloud_of(chunk(whole.pos, None, whole.predicted, whole.confidence), name="new.laz")
    tab = show(cloud_of(whole), unlabelled, classified, cloud_of(chunk(whole.pos[:1]), name="one.xyz"))
    assert tab.texts("#file option") == ["tile.laz", "new.laz", "chair.off: chair", "one.xyz"]
    tab.click("Error")
    tab.page.keyboard.press("n")
    assert (tab.texts("#modes button"), tab.texts("#scores div")) == (["Prediction", "Confidence", "Height"], [])
    assert [area > 0 for area in tab.areas(WATER, WRONG)] == [True, False]
    tab.page.select_option("#file", index=2)
    assert (tab.texts("#modes button"), tab.texts("#scores div")) == (
        ["Height"],
        ["Predicted class chair", "Score 87.5%"],
    )
    assert min(tab.areas(LOWEST, HIGHEST)) > 10_000
    tab.click("Next file")
    assert tab.where("#22b08f")[0].mean(axis=0) == pytest.approx([300, 300], abs=2)
    tab.click("Next file")
    assert tab.areas(WRONG)[0] > 10_000


def test_names_stay_text(show):
    points = chunk(np.eye(5, 3), np.arange(5), np.arange(5), **dict.fromkeys(AWKWARD, np.arange(5)))
    clouds = [cloud_of(points, name=name) for name in [*AWKWARD, "two\nlines"]]
    clouds[-1].verdict = AWKWARD[1], 1.0
    tab = show(*clouds, names=AWKWARD, title=AWKWARD[0], notes=AWKWARD)
    assert tab.texts("#file option") == [*AWKWARD, f"two\\nlines: {AWKWARD[1]}"]
    assert tab.texts("#classes .name") == tab.texts("#notes p") == tab.texts("#field option")[1:] == AWKWARD
    assert (tab.texts("#run"), tab.page.title()) == ([AWKWARD[0]], f"{AWKWARD[0]} - expt view")
    tab.click("Previous file")
    assert tab.texts("#scores dd")[0] == AWKWARD[1]
    assert (tab.page.evaluate("window.ran"), tab.page.locator("img").count()) == (None, 0)


def test_without_webgl_it_says_so_and_still_gives_the_scores(show, launch):
    tab = show(cloud_of(scene()), browser=launch("--disable-3d-apis"))
    tab.click("Error")
    assert "no WebGL 2" in tab.page.get_by_role("alert").inner_text()
    assert (tab.texts("#scores dd"), tab.areas(RIGHT)[0] < 1_000) == (["75.0%", "50.0%"], True)
