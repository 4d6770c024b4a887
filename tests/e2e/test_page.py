"""The web page, in Chromium, against real servers."""

# ruff: noqa: F811

import json
import re

from playwright.sync_api import expect

from tests.e2e.browser import CHAT, KEY, MARKUP, browser, chat, server, tab, tiny_model  # noqa: F401
from tests.e2e.live import LiveServer


def test_the_files_need_no_key_and_are_revalidated_and_confined(server):
    for path, kind in ("/", "text/html"), ("/static/main.js", "text/javascript"), ("/static/base.css", "text/css"):
        reply = server.http.get(path)
        assert reply.headers["content-type"].startswith(kind)
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert (reply.headers["x-content-type-options"], reply.headers["cache-control"]) == ("nosniff", "no-cache")
        assert server.http.get(path, headers={"if-none-match": f"W/{reply.headers['etag']}"}).status_code == 304
        assert server.http.get(path, headers={"if-none-match": '"older"'}).content == reply.content
    for name in "missing.js", "..%2Fapp.py", "%2E%2E", "main.js%00":
        assert server.http.get(f"/static/{name}", headers={"authorization": f"Bearer {KEY}"}).status_code == 404


def test_the_page_asks_for_the_key_and_waits_quietly_for_the_right_one(tab, server):
    tab.expected_error = "401"
    tab.open(server.url)
    expect(tab("#key")).to_be_focused()
    expect(tab("#key-error")).to_be_empty()
    assert tab.polls_in_a_minute() == 0
    tab("#key").fill("wrong 鍵")
    tab("#key").press("Enter")
    expect(tab("#key-error")).to_contain_text("did not accept")
    tab("#key").fill(f" {KEY} ")
    tab("#key").press("Enter")
    expect(tab("#health")).to_have_text("Healthy")
    expect(tab("#key-form")).to_be_hidden()
    tab.page.reload()
    expect(tab("#health")).to_have_text("Healthy")
    assert tab.page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    assert not any(KEY in url for url in tab.urls)
    tab("#forget-key").click()
    expect(tab("#key")).to_be_visible()


def test_a_chat_keeps_markup_as_text_and_leaves_cached_blocks_on_the_map(chat, server):
    chat.add_to_requests(structured_outputs={"choice": [MARKUP]})
    chat("#options summary").click()
    chat("#system").fill("Be brief.")
    chat("#temperature").fill("0")
    chat("#max-tokens").fill("200")
    first = chat.send(MARKUP)
    assert (first["temperature"], first["max_tokens"]) == (0, 200)
    assert chat(".turn .text").all_text_contents() == [MARKUP, MARKUP]
    assert chat("#transcript :is(img, b, script)").count() == 0
    second = chat.send("x" * 300)
    assert [message["content"] for message in second["messages"]] == ["Be brief.", MARKUP, MARKUP, "x" * 300]
    expect(chat(".figures").last).to_contain_text("prompt tokens cached")

    chat.poll()
    stats = server.http.get("/v1/overview", headers={"authorization": f"Bearer {KEY}"}).json()["stats"]
    assert stats["cached_blocks"] > 0
    expect(chat("#blocks-cached")).to_have_text(f"{stats['cached_blocks']:,}")
    expect(chat("#output-chart")).to_have_accessible_name(re.compile(r"peak of [1-9]"))
    assert colours_on_the_map(chat) >= {"cached"}
    chat.page.set_viewport_size({"width": 320, "height": 640})
    assert chat.page.evaluate("[document.documentElement, transcript].every(e => e.scrollWidth <= e.clientWidth)")

    chat("#clear").click()
    assert [message["content"] for message in chat.send("Anew")["messages"]] == ["Be brief.", "Anew"]
    assert chat(".turn").count() == 2


def colours_on_the_map(tab):
    script = """canvas => {
        const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
        const seen = new Set(new Uint32Array(data.buffer));
        const pixel = hex => parseInt("ff" + hex.match(/\\w\\w/g).reverse().join(""), 16);
        const style = getComputedStyle(canvas);
        return ["free", "cached", "used", "shared"].filter(id => seen.has(pixel(style.getPropertyValue("--" + id))));
    }"""
    return set(tab("#block-map").evaluate(script))


def test_only_a_plain_enter_sends_and_stop_ends_the_reply(chat):
    chat.add_to_requests(ignore_eos=True, max_tokens=8000)
    chat("#prompt").fill("にほん")
    chat("#prompt").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat("#prompt").dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    chat("#prompt").press("Shift+Enter")
    expect(chat("#prompt")).to_have_value("にほん\n")
    # The page presses Stop itself at the first token, so that no slow machine lets the reply finish first.
    chat.page.evaluate("""() => new MutationObserver(() => {
        if (document.querySelector(".model .text")?.textContent) document.getElementById("stop").click();
    }).observe(transcript, {subtree: true, characterData: true})""")
    chat("#prompt").press("Enter")
    expect(chat(".figures")).to_contain_text("stopped")
    expect(chat("#send")).to_be_visible()


def test_reasoning_is_shown_apart_and_every_error_is_shown(chat):
    chat.expected_error = "400"
    chat.send("word " * 9000)
    expect(chat("#problem")).to_contain_text("8192")
    expect(chat("#prompt")).to_have_value("word " * 9000)

    deltas = [{"choices": [{"delta": delta}]} for delta in ({"reasoning": MARKUP}, {"content": "So"})]
    for ending, shown in ([{"error": {"message": MARKUP}}], MARKUP), ([], "before the reply was complete"):
        events = "".join(f"data: {json.dumps(event)}\n\n" for event in deltas + ending)
        chat.page.route(CHAT, lambda route, _, events=events: route.fulfill(body=events))
        chat.send("Think")
        expect(chat(".turn").last.locator(".reasoning")).to_have_text(MARKUP)
        expect(chat(".turn").last.locator(".text")).to_have_text("So")
        expect(chat(".turn").last.locator(".error")).to_contain_text(shown)


def test_one_live_block_shows_in_a_pool_of_half_a_million(chat):
    runs = [[0, 200_000], [2, 1], [1, 200_000], [3, 1], [0, 99_998]]
    chat.page.route("**/v1/overview/blocks*", lambda route: route.fulfill(json={"runs": runs}))
    chat.poll()
    expect(chat("#blocks-free")).to_have_text("299,998")
    expect(chat("#map-note")).to_contain_text("A cell is")
    assert colours_on_the_map(chat) == {"free", "cached", "used", "shared"}
    assert chat("#block-map").bounding_box()["height"] < 250


def test_a_hidden_tab_does_not_poll(chat):
    hide = """value => {
        Object.defineProperty(document, "hidden", {value, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    chat.page.evaluate(hide, True)
    chat.page.evaluate("fetch('health').then(reply => reply.text())")  # any earlier poll is on record after this
    assert chat.polls_in_a_minute() == 0
    with chat.page.expect_request("**/v1/overview"):
        chat.page.evaluate(hide, False)


def test_the_page_works_under_a_path_prefix(tab, server):
    def proxy(route):
        path = route.request.url.removeprefix(f"{server.url}/llm")
        reply = server.http.get(path, headers={"authorization": f"Bearer {KEY}"})
        route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)

    tab.page.route("**/llm/**", proxy)
    tab.open(f"{server.url}/llm")
    expect(tab("#blocks-used")).to_have_text(re.compile(r"\d"))
    tab.page.unroute_all(behavior="ignoreErrors")


def test_an_open_server_shows_its_warning_continues_text_and_is_missed_when_it_stops(tab, tmp_path):
    with LiveServer(tiny_model(tmp_path, chat=False), ["--kv-cache-budget", "1KiB", "--threads", 1]) as server:
        tab.open(server.url)
        warning = tab("#warnings .notice").filter(has_text="The KV cache has no bound")
        expect(warning).to_contain_text("gives zero blocks: 1.0 KiB were requested")
        assert not re.search(r"kv_budget|\d{4}", warning.text_content())
        for width, height in (390, 664), (1280, 600):
            tab.page.set_viewport_size({"width": width, "height": height})
            expect(tab("#send")).to_be_in_viewport(ratio=1)
        expect(tab("#warning-count")).to_have_text("1 warning")
        expect(warning).to_contain_text("Raise --kv-cache-budget")
        expect(tab("#pool-size")).to_contain_text("Unbounded")
        expect(tab("#memory-parts")).to_contain_text("Weights")
        tab("#options summary").click()
        expect(tab("#system")).to_be_hidden()
        tab("#temperature").fill("0")
        tab("#max-tokens").fill("8")
        assert tab.send("Once upon")["prompt"] == "Once upon"
        alone = server.post("/v1/completions", prompt="Once upon", temperature=0, max_tokens=8)
        assert tab(".model .text").text_content() == alone["choices"][0]["text"]
        assert tab.errors == []
    tab.expected_error = "Failed to load resource"
    tab.poll()
    expect(tab("#health")).to_have_text("Unreachable")
    expect(tab("#unreachable")).to_contain_text("out of date")
