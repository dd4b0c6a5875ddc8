"""The page in Debian's Chromium. An error, or a request to anywhere else, fails any test here."""

import shutil
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, ObservedPeriod
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.reports.usage import gather_usage
from fleetwatch.reports.usage.page import usage_html
from fleetwatch.web.server import serving
from tests.web.busy_morning import busy_morning
from tests.web.client import editing, with_a_job

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)

PHONE = {"width": 360, "height": 740}
OVERFLOW = """[document.documentElement, document.querySelector("dialog")]
    .some((node) => node.scrollWidth > node.clientWidth)"""
LOWEST_CONTROL = """Math.min(...[...document.querySelectorAll("button, input, summary")]
    .map((node) => node.offsetHeight).filter(Boolean))"""
LEAST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = (colours) => {
    for (pen.fillStyle of colours) pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) =>
    node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  return Math.min(...[...document.querySelectorAll("main *")].filter(hasText).map((node) => {
    const ratio = light([getComputedStyle(node).color]) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=quiet)
        yield browser
        await browser.close()


@asynccontextmanager
async def tab(browser, **options):
    page, faults = await browser.new_page(locale="en-GB", **options), []

    def on_console(message):
        if not message.text.startswith("Failed to load resource"):
            faults.append(message.text)  # such as a breach of the content security policy

    page.on("console", on_console)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda asked: "127.0.0.1:" in asked.url or faults.append(asked.url))
    try:
        yield page
    finally:
        await page.close()
    assert faults == []


async def test_the_morning_by_keyboard_in_light_and_dark(browser, morning):
    async with serving(with_a_job(morning)) as server, tab(browser) as page:
        await page.goto(server.url)
        await expect(page.locator("h1")).to_have_text("4 machines need attention")
        await expect(page.locator("#attention .name")).to_have_text(
            ["a10-31", "a10-26", "a10-08", "a10-35"]
        )
        await expect(page.locator("#banner")).to_be_hidden()
        await expect(page.locator("#jobs")).to_contain_text("llmwaiting")
        await expect(page.locator(".tile")).to_have_count(43)
        await expect(page.get_by_title("a10-01: Healthy")).to_have_text("a10-013 jobs")
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            assert 4.5 <= await page.evaluate(LEAST_CONTRAST) < 21, scheme

        await page.locator("#attention button").last.focus()
        for key in ("Tab", "ArrowRight", "ArrowDown", "Home", "Enter"):
            await page.keyboard.press(key)
        detail = page.get_by_role("dialog", name="a10-31")
        await expect(detail).to_contain_text("xid.79")
        await expect(detail.locator(".history li").first).to_contain_text("ann holds it")
        await page.keyboard.press("Escape")
        await expect(page.locator(".tile").first).to_be_focused()

        async with editing(morning) as edit:
            await edit.save(replace(edit.records["a10-02"], findings=None))
        await expect(page.locator("h1")).to_have_text("5 machines need attention")
        await expect(page.locator(".tile").first).to_be_focused()
        await page.keyboard.press("Tab")
        await expect(page.get_by_role("button", name="15 min", exact=True)).to_be_focused()

        await page.keyboard.type("/a10-17")
        await expect(page.locator(".tile")).to_have_count(1)
        for kind in ("up", "evicted", "faulty", "repairing"):
            await expect(page.locator(f".lane .span.{kind}").first).to_be_visible()


async def test_hostile_text_stays_text_and_fits_a_phone(browser, morning, monkeypatch):
    names = [
        "<img src=x onerror=alert(1)>",
        '"><script>alert(2)</script>',
        "' onfocus='alert(3)' autofocus {{7*7}} ${7*7}",
        "__proto__",
        "W" * 250,
        "safe\u202egnp.exe\x1b[2J",
    ]
    line = "NVRM: </pre><iframe src=javascript:alert(4)></iframe>" + "M" * 300
    finding = Finding("xid.79", Verdict.MOVE, line, {"line": line, "<b>": ["</script>"]})
    async with editing(morning) as edit:
        twins = [edit.twin("a10-01", name=name, id=f"a/?#%&{name}", size=line) for name in names]
        await edit.save(
            *(replace(twin, findings=(finding,)) for twin in twins),
            events=[
                Event("machine.rebooted", "tiles", twin.machine.name, twin.machine.id, reason=line)
                for twin in twins
            ],
        )
    monkeypatch.setenv("FLEETWATCH_TOKEN", token := "0123456789abcdef")
    login = {"username": "ann", "password": token}
    async with (
        serving(morning) as server,
        tab(browser, viewport=PHONE, http_credentials=login) as page,
    ):
        await page.goto(server.url)
        for name in [*names[:-1], "safe?gnp.exe?[2J"]:
            await page.locator(".tile", has_text=name).click()
            await expect(page.locator("#detail-title")).to_have_text(name)
            await expect(page.locator(".history")).to_contain_text(line)
            await page.get_by_text("Evidence").click()
            await expect(page.locator("pre")).to_contain_text(line)
            assert await page.locator("body :is(img, script, iframe, b, [onfocus])").count() == 1
            assert not await page.evaluate(OVERFLOW)
            assert await page.evaluate(LOWEST_CONTROL) >= 44
            await page.get_by_role("button", name="Close").click()


async def test_a_fault_that_can_wait_says_so(browser, morning):
    finding = Finding("ecc.unrepaired", Verdict.MOVE, "old counts", urgency=Urgency.IDLE)
    async with editing(morning) as edit:
        await edit.save(replace(edit.records["a10-01"], findings=(finding,)))
    async with serving(morning) as server, tab(browser) as page:
        await page.goto(server.url)
        tile = page.get_by_title("a10-01: Needs a move once idle")
        await expect(tile).to_contain_text("not urgent")
        await tile.click()
        detail = page.get_by_role("dialog", name="a10-01")
        await expect(detail.locator("ul.rows").first).to_contain_text("move once idle")


async def test_it_says_when_its_data_is_stale_and_when_the_daemon_is_gone(browser, morning):
    async with tab(browser) as page, editing(morning) as edit:
        banner = page.locator("#banner")
        await edit.save(listed_ago=3600)
        async with serving(morning) as server:
            await page.goto(server.url)
            await expect(banner).to_contain_text("Stale. The machines of tiles have not been")
            await expect(page).to_have_title("(stale) fleetwatch")
        await expect(banner).to_contain_text("fleetwatch does not answer")
        await expect(page.locator("h1")).to_contain_text("Last known")
        await expect(page.locator("#fleets header")).not_to_contain_text("ago")
        await expect(page.locator(".tile").first).to_have_css("filter", "grayscale(1)")

        await edit.save(listed_ago=0)
        async with serving(morning.model_copy(update={"listen": server.url[7:-1]})):
            await expect(page.locator("#pulse")).to_have_text("Live")
            await expect(banner).to_be_hidden()


async def test_a_fault_stays_in_view_while_it_is_repaired(browser, morning):
    async with serving(morning) as server, tab(browser) as page:
        await page.goto(f"{server.url}#machine=a10-26")
        detail = page.get_by_role("dialog", name="a10-26")
        await expect(detail.locator("ul.rows").first).to_contain_text("not yet known to be fixed")
        await expect(detail.locator("ul.rows").first).to_contain_text("28 uncorrectable")
        await expect(detail.locator(".gpus")).to_contain_text("GPU 0 · A10had the fault")


async def test_it_shows_what_waits_what_is_idle_and_each_gpu(browser, morning):
    async with serving(await busy_morning(morning)) as server, tab(browser) as page:
        await page.goto(server.url)
        await expect(page.locator("#idle .name")).to_have_text(["a10-41", "a10-40"])
        await expect(page.locator("#attention code").first).to_contain_text("fleetwatch approve")
        for words, name in (("waits for idle", "a10-19"), ("on hold", "a10-31")):
            await page.get_by_role("searchbox").fill(words)
            await expect(page.locator(".tile .name")).to_have_text([name])
            await expect(page.locator(".tile")).to_contain_text(words)

        await page.get_by_role("searchbox").fill("a10-12")
        await page.keyboard.press("Enter")
        detail = page.get_by_role("dialog", name="a10-12")
        await expect(detail.locator(".request")).to_contain_text("You would lose")
        await expect(detail.locator(".command")).to_contain_text("approve a10-12 --config /")
        await expect(detail.locator(".gpus .title .quiet")).to_have_text(
            ["no fault found", "no fault found", "xid.79", "no fault found"]
        )
        for words in ("gpu12 is IDLE+DRAIN", "Cordoned", "3 faults in 30 days"):
            await expect(detail).to_contain_text(words)


async def test_panels_leave_no_back_steps_even_with_a_login_in_the_url(
    browser, morning, monkeypatch
):
    monkeypatch.setenv("FLEETWATCH_TOKEN", token := "0123456789abcdef")
    async with serving(morning) as server, tab(browser) as page:
        await page.goto(server.url.replace("//", f"//ann:{token}@") + "#machine=A10-31")
        detail = page.get_by_role("dialog", name="a10-31")
        await expect(detail).to_be_visible()
        for close in (lambda: page.keyboard.press("Escape"), page.go_back):
            await close()
            await expect(detail).to_be_hidden()
            await page.locator(".tile").first.click()
            await expect(detail).to_be_visible()
        await page.get_by_role("button", name="Close").click()
        await expect(detail).to_be_hidden()
        await page.go_back()
        assert page.url == "about:blank"


async def test_after_an_outage_not_known_is_not_no(browser, morning):
    async with editing(morning) as edit:
        wall = edit.clock().wall
        edit.state = replace(edit.state, watch=ObservedPeriod(wall + 600, wall + 600))
        await edit.save(
            *(replace(old, departed=True) for old in edit.records.values() if not old.is_fit),
            listed_ago=0,
            writes=[OBSERVED_PERIODS.put("0", ObservedPeriod(0, wall - 3600))],
        )
        async with serving(morning) as server, tab(browser) as page:
            await page.goto(server.url)
            await expect(page.locator("h1")).to_have_text("Checking the machines again")
            await expect(page.locator("#summary")).to_contain_text("not known for 38 of 38")
            await expect(page.locator("#attention")).to_have_text("Not known yet")
            await page.locator(".tile").first.click()
            await expect(page.get_by_role("dialog")).to_contain_text("Fit for workNot known")


async def test_the_report_shows_every_column_on_a_phone(browser, morning):
    async with editing(morning) as edit:
        at = edit.clock()
        usage = await gather_usage(morning.fleet, edit.store, at, at.wall - 86400, at.wall, "USD")
    async with tab(browser, viewport=PHONE) as page:
        await page.set_content(usage_html(usage))
        edges = await page.locator("td").evaluate_all(
            "(cells) => cells.map((cell) => cell.getBoundingClientRect().right)"
        )
        assert 0 < max(edges) <= PHONE["width"]


async def test_five_thousand_machines_show_the_worst_and_find_the_rest(browser, morning):
    async with editing(morning) as edit:
        await edit.save(*(edit.twin("a10-01", name=f"n{n}", id=f"n{n}") for n in range(4957)))
    async with serving(morning) as server, tab(browser) as page:
        await page.goto(server.url)
        await expect(page.locator("#summary")).to_contain_text("4,995 of 5,000 machines")
        await expect(page.locator(".tile")).to_have_count(400)
        await expect(page.locator(".tile").first).to_have_accessible_name(
            "a10-31: Needs a move, on hold"
        )
        await page.get_by_role("button", name="Show 400 more").click()
        await expect(page.locator(".tile")).to_have_count(800)
        await page.locator("#filters button", has_text="Evicted").click()
        await expect(page.locator(".tile .name")).to_have_text(["a10-08", "a10-35"])
        await page.locator("#filters button", has_text="Evicted").click()
        await page.get_by_role("searchbox").fill("N4956")
        await expect(page.locator(".tile .name")).to_have_text(["n4956"])
