"""The explorer's page in a real browser. A script's error, or any request, fails the test."""

import shutil

import numpy as np
import pytest
from filters import S, correlation
from products import layer, patches

import schedconv as sc
from schedconv import library
from schedconv.analysis.pictures.tile import kinds_of
from schedconv.analysis.tile import trace_tile

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
TILED = S.tile(y=16, x=32).place("weights", "constant").stage("image", "shared")
IMAGE = sc.Input("image", (64, 96), "float32")


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    faults, context = [], browser.new_context(offline=True, viewport={"width": 1300, "height": 900})

    def opened(text):
        (path := tmp_path / "page.html").write_text(text, encoding="utf-8")
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", lambda message: faults.append(message.text))
        tab.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        tab.goto(path.as_uri())
        return tab

    yield opened
    context.close()
    assert faults == []


def compiled(func, schedule):
    return sc.compile(func, schedule, device="simulator", arch="sm_90")


@pytest.fixture(scope="module")
def blur():
    wide = S.tile(y=64, x=64).per_thread(y=4, x=4)
    return compiled(correlation(5, "reflect"), TILED).explore(name="tiled", beside={"wide": wide}, H=64, W=128)


def canvas(tab, kind):
    return tab.locator(f"[data-kind={kind}] canvas")


def test_arrow_keys_step_through_the_directives(show, blur):
    tab = show(blur.html)
    code, added = tab.get_by_role("region", name="CUDA"), tab.get_by_label("CUDA").locator("[data-mark='+']")
    expect(added.filter(has_text="__syncthreads")).to_have_count(1)
    expect(tab.locator(".figures")).to_contain_text("3,200 bytes0 bytes")
    tab.locator("[aria-current=true]").press("ArrowUp")
    expect(tab.locator(":focus")).to_have_text('.place("weights", "constant")')
    expect(code).not_to_contain_text("__syncthreads")
    expect(added.first).to_contain_text("__constant__")

    tab.get_by_label("Schedule").first.select_option("wide")
    tab.get_by_role("button", name=".tile(").click()
    expect(tab.get_by_role("alert")).to_contain_text("4096 threads")


def test_a_line_lights_its_directive_and_the_other_way_round(show, blur):
    tab = show(blur.html)
    tab.get_by_label("CUDA").get_by_text("__syncthreads").hover()
    expect(tab.locator(".directives .lit")).to_have_text(['.stage("image", "shared")'])
    tab.get_by_role("button", name=".place(").hover()
    expect(tab.locator(".line.lit").first).to_contain_text("__constant__")
    expect(tab.locator(".line.lit").filter(has_text="__syncthreads")).to_have_count(0)
    tab.mouse.move(0, 0)
    tab.get_by_label("CUDA").press("ArrowDown")
    expect(tab.locator(".directives .lit")).to_have_text(['.place("weights", "constant")'])


def test_a_block_is_picked_on_the_image_and_a_thread_by_pointing(show, blur):
    tab = show(blur.html)
    expect(tab.locator(".legend")).not_to_contain_text("ghost")
    canvas(tab, "map").click(position={"x": 145, "y": 70})
    expect(tab.get_by_label("Block", exact=True)).to_have_value("15")
    expect(tab.locator(".legend")).to_contain_text("ghost")
    canvas(tab, "map").press("ArrowUp")
    expect(tab.get_by_label("Block", exact=True)).to_have_value("11")

    tab.get_by_label("Block", exact=True).fill("5")
    tab.keyboard.press("Enter")
    before = canvas(tab, "shared").evaluate("canvas => canvas.toDataURL()")
    canvas(tab, "output").hover(position={"x": 3, "y": 3})
    told = "Thread 0, of warp 0, loads 4 of image, reads 25 of image_tile, writes 1 of blur, writes 4 of image_tile"
    expect(tab.get_by_role("status")).to_contain_text(told)
    assert canvas(tab, "shared").evaluate("canvas => canvas.toDataURL()") != before
    canvas(tab, "output").press("ArrowDown")
    expect(tab.get_by_role("status")).to_contain_text("Thread 32, of warp 1")


def resampled():
    (y, x), func = sc.axes(y=96, x=47), sc.Func("resampled")
    func[y, x] = sc.border(IMAGE, "mirror")[y * 2 // 3 + 1, 2 * x - 1] + IMAGE[y * 2 // 3, 2 * x + 1]
    return func


PICTURES = {
    "no tile": (correlation(3, "wrap", shape=(20, 50)), S),
    "staged": (correlation(5, "reflect", shape=(40, 70)), TILED),
    "input tile": (correlation(5, shape=(40, 70)), S.tile(y=12, x=12).stage("image", "shared", block="input")),
    "cached halo": (correlation(5, "nearest", shape=(40, 72)), TILED.cache_halo("image")),
    "bulk": (correlation(3, shape=(40, 64)), S.tile(y=16, x=32).per_thread(y=4).stage("image", "shared", copy="bulk")),
    "resampled": (resampled(), S.tile(y=10, x=16)),
    "tensor cores": (layer(16, 16), patches()),
}
TRACE = """block => {
  const picture = data.pictures[lastStep(data.schedules[0]).kernels.at(-1).picture];
  const [outputs, loads] = traceBlock(picture, block).map((cells) => [...cells.values()]);
  const [source, box] = [picture.panels[1], boxOf(outputs.map(({ at }) => at))];
  const needed = neededBy(source, box);
  const kinds = loads.map((cell) => [...cell.at, KINDS[kindOf(source, needed, cell.at, cell)]]);
  const picked = outputs.map(({ at }) => at).filter((_, n) => n % 37 === 0).map((at) => blockAt(picture, block, at));
  return { box, needed, kinds, picked, threads: outputs.map(({ at, thread }) => [...at, thread]) };
}"""


@pytest.mark.parametrize("name", PICTURES)
def test_the_page_finds_in_any_block_what_the_compiler_does(show, name):
    kernel = compiled(*PICTURES[name])
    tab = show(kernel.explore(steps=False).html)
    for block in (0, 1, -1):
        tile = trace_tile(kernel._variants, {}, None, block)
        found, reads = tab.evaluate(TRACE, tile.block), tile.reads
        assert np.array_equal(found["box"], tile.window) and np.array_equal(found["needed"], reads.needed)
        assert set(found["picked"]) == {tile.block}
        (top, _), (left, _) = tile.window
        owners = {(top + y, left + x, tile.threads[y, x]) for y, x in np.argwhere(tile.threads >= 0)}
        assert set(map(tuple, found["threads"])) == owners
        (top, bottom), (left, right) = reads.window
        shown = {
            (y - top, x - left): kind for y, x, kind in found["kinds"] if top <= y <= bottom and left <= x <= right
        }
        assert shown.keys() == set(map(tuple, np.argwhere(reads.staged | reads.direct)))
        words = {1: "tile, copied", 2: "tile, from", 3: "halo, copied", 4: "halo, from", 6: "loaded, not"}
        kinds = kinds_of(reads)
        assert all(kind.startswith(words[kinds[at]]) for at, kind in shown.items())


@pytest.mark.parametrize(("pad", "told"), [(0, "up to 32-way bank conflicts"), (1, "no bank conflicts")])
def test_bank_conflicts_show_on_the_shared_tile(show, pad, told):
    (y, x), turned = sc.axes(y=96, x=64), sc.Func("turned")
    turned[y, x] = IMAGE[x, y]
    schedule = S.tile(y=32, x=32).stage("image", "shared", pad=pad, vector=1)
    tab = show(compiled(turned, schedule).explore(beside={}).html)
    expect(tab.locator("[data-kind=shared]")).to_contain_text(told)
    canvas(tab, "shared").hover()
    assert ("in a 32-way bank conflict" in tab.get_by_role("status").inner_text()) == (pad == 0)


def test_two_schedules_stand_side_by_side_on_the_roofline(show, blur):
    tab = show(blur.html)
    tab.get_by_role("button", name="Side by side").press("Enter")
    expect(tab.get_by_role("row", name="shared memory")).to_have_text("shared memory3,200 bytes0 bytes")
    tiled, wide = (float(tab.locator(f".roofline .{side} circle").get_attribute("cx")) for side in ("first", "second"))
    assert tiled > wide
    expect(tab.get_by_role("region", name="tiled").locator("[data-mark='+']", has_text="__sync")).to_have_count(1)
    tab.get_by_label("Second").select_option("tiled")
    expect(tab.locator(".pair [data-mark='+']")).to_have_count(0)


def chain(names):
    func, weights = IMAGE, sc.Input("weights", (3, 3), "float32")
    for name in names:
        func = library.correlate(func, weights, "constant", name=name)
    return compiled(func, S.tile(y=8, x=32).on(names[1]).compute_at("shared"))


def test_the_graph_leads_to_a_kernels_code(show):
    tab = show(chain(["first", "second", "third"]).explore(steps=False).html)
    expect(tab.locator(".kernel")).to_contain_text(["first 64 × 96", "third 64 × 96 second"])  # noqa: RUF001
    expect(tab.locator(".graph path")).to_have_count(1)
    tab.locator(".kernel").first.press("Enter")
    expect(tab.get_by_label("CUDA")).to_contain_text("first_kernel")
    expect(tab.get_by_label("CUDA")).not_to_contain_text("third_kernel")


def test_names_stay_text(show):
    names = ["<img src=x onerror=alert(1)>", "</script><script>document.title='lost'</script>", "<!--$data & é\"'"]
    tab = show(chain(names).explore(name=names[0], beside={"__proto__": S, names[1]: S}).html)
    for view in tab.locator("nav button").all():
        view.click()
    assert tab.title() == tab.locator("h1").inner_text() == names[2]
    assert tab.locator("img").count() == 0 and tab.locator("script").count() == 2
    expect(tab.locator(".kernel code")).to_have_text([names[1]])


def test_it_fits_a_narrow_window_and_follows_a_dark_theme(show):
    tab = show(chain(["a_func_with_a_very_long_name_" * 2, "second", "third"]).explore(beside=[S]).html)
    picture = canvas(tab, "output").evaluate("canvas => canvas.toDataURL()")
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
    tab.wait_for_timeout(100)
    assert canvas(tab, "output").evaluate("canvas => canvas.toDataURL()") != picture
    tab.set_viewport_size({"width": 340, "height": 700})
    for view in tab.locator("nav button").all():
        view.click()
        assert tab.evaluate("document.documentElement.scrollWidth") <= 340


def test_it_runs_in_a_notebooks_frame(show, blur):
    frame = show(f"<!doctype html><meta charset=utf-8>{blur._repr_html_()}").frame_locator("iframe")
    expect(frame.get_by_role("status")).to_contain_text("reads 25 of image_tile")
