"""The report, in a real browser. It needs Chromium and its driver on the path."""

import importlib
import os
import shutil

import pytest
from support import MIB, command

import vmmem
from vmmem.lifetimes import Lifetime, Lifetimes

pytestmark = pytest.mark.peers

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data &amp;'
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1200,1100"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
COLOURED_SHARE = """
const canvas = document.getElementById(arguments[0]);
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
let coloured = 0;
for (let i = 0; i < data.length; i += 4) coloured += Math.abs(data[i] - data[i + 2]) > 40;
return coloured / (data.length / 4);
"""


@pytest.fixture(scope="module")
def webdriver():
    return importlib.import_module("selenium.webdriver")


@pytest.fixture(scope="module")
def chromium(webdriver):
    options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
    assert driver, "install chromium and chromium-driver"
    options.binary_location = shutil.which("chromium") or ""
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(chromium, tmp_path):
    def show(buffers, name="trace.csv"):
        Lifetimes.of(buffers).save(tmp_path / name)
        assert command("report", name, cwd=tmp_path).returncode == 0
        chromium.get((tmp_path / "report.html").as_uri())
        return lambda selector: chromium.find_element("css selector", selector)

    yield show
    assert chromium.get_log("browser") == []
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []


def test_ids_and_labels_stay_text(webdriver, chromium, show):
    find = show(
        [Lifetime(HOSTILE, 0, 9, 8 * MIB, label=HOSTILE), Lifetime("b", 3, 4, MIB)], "<b>.csv"
    )
    assert chromium.title == find("h1").text == "<b>.csv"
    assert find("#peak-live").text == "9.0 MiB"
    assert find("#largest tbody tr").text == f"8.0 MiB 88.9% {HOSTILE} {HOSTILE} 0 to 9"
    webdriver.ActionChains(chromium).move_to_element(find("#map")).perform()
    assert find("#tip").text.splitlines()[:3] == [
        f"id {HOSTILE}",
        HOSTILE,
        "8 MiB (8,388,608 bytes)",
    ]
    assert chromium.find_elements("css selector", "img, b") == []


def test_sixty_thousand_buffers_can_be_zoomed_into(webdriver, chromium, show):
    find = show([(i, i, i + 1 + i % 40, 20_000 + i % 977 * 100) for i in range(60_000)])
    assert all(
        chromium.execute_script(COLOURED_SHARE, chart) > 0.3 for chart in ("timeline", "map")
    )

    def events_in_view():
        pointer = webdriver.ActionChains(chromium)
        for side in -400, 400:
            pointer.move_to_element_with_offset(find("#timeline"), side, 0).perform()
            yield int(find("#tip").text.split()[1].replace(",", ""))

    whole = list(events_in_view())
    webdriver.ActionChains(chromium).drag_and_drop_by_offset(find("#map"), 20, 0).perform()
    first, last = events_in_view()
    assert whole[0] < first < last < first + 3000 < whole[1]
    find("#reset").click()
    assert list(events_in_view()) == whole
    find("#to-peak").click()
    first, last = events_in_view()
    assert 0 < last - first < 300


def test_a_plan_is_shown_with_its_own_offsets(chromium, show):
    find = show(vmmem.planning.plan([("a", 0, 2, 100), ("b", 1, 3, 50, 1, 1000)]).buffers)
    assert "the plan's own offsets" in find(".note").text
    assert "Peak reserved\n1.0 KiB" in find("dl").text


@pytest.mark.parametrize("buffers", [[], [("nothing", 0, 1, 0)]])
def test_a_trace_with_no_bytes(show, buffers):
    assert show(buffers)("#peak-live").text == "0 B"
