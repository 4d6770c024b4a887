"""The web page's conversation: what is sent, what is shown, and what a reload keeps."""

# ruff: noqa: F811

import json
import re

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import CHAT, KEY, MARKUP, OTHER_KEY, OTHER_NAME, browser, chat, server, tab, tiny_model  # noqa: F401
from tests.e2e.live import LiveServer, wait_until
from tests.engine.adapters import save_adapter
from tests.engine.harness import load_oracle
from tests.engine.towers import picture_file

MARKDOWN = f"""# Title
Some **bold**, a [link](https://example.com/a) and [none](javascript:alert(1)).
![a picture](https://example.com/b.png) {MARKUP}

3. three
4. `four`

| a | b |
| --- | --: |
| 1 | 2 |

```html
<i>code</i>
```"""


def answer_with(tab, *deltas):
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    tab.page.route(CHAT, lambda route: route.fulfill(body=events + "data: [DONE]\n\n"))


def hold_requests(tab):
    held = []
    tab.page.route(CHAT, lambda route: held.append(route))
    return held


def said(body):
    return [message["content"] for message in body["messages"]]


def test_a_double_click_on_send_sends_once_and_does_not_stop_the_reply(chat):
    held = hold_requests(chat)
    chat("#prompt").fill("One")
    with chat.page.expect_request(CHAT):
        chat("#send").dblclick()
    expect(chat("#stop")).to_be_visible()
    [route] = wait_until(lambda: chat.page.evaluate("0") or held, "the request")
    route.continue_(post_data=route.request.post_data_json | {"structured_outputs": {"choice": ["Yes"]}})
    expect(chat("#send")).to_be_visible()
    answer_with(chat, {"content": "So"})
    assert said(chat.send("Two")) == ["One", "Yes", "Two"] == chat(".turn .text").all_text_contents()[:3]


def test_a_message_that_is_stopped_before_its_first_token_returns_to_the_input(chat):
    hold_requests(chat)
    chat("#prompt").fill("One")
    chat("#send").click()
    chat("#prompt").fill("and more")
    chat("#stop").dblclick()
    expect(chat("#prompt")).to_have_value("One\n\nand more")
    expect(chat(".turn")).to_have_count(0)
    answer_with(chat, {"content": "So"})
    assert said(chat.send("Two")) == ["Two"]


def test_a_reload_keeps_the_chat_the_draft_and_the_options_and_every_option_is_sent(chat):
    options = {"temperature": 0.5, "max_tokens": 9, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3}
    options |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": -0.3}
    chat("#options summary").click()
    for name, value in options.items():
        chat(f"[name={name}]").fill(str(value))
    chat("#system").fill("Be brief."), chat("#stop-at").fill("END\n\nFIN"), chat("#effort").select_option("none")
    first = chat.send("One")
    assert first.items() >= (options | {"stop": ["END", "FIN"], "reasoning_effort": "none"}).items()
    expect(chat(".figures")).to_contain_text("9 tokens")
    before, shown = said(chat.send("Two")), chat(".figures").all_text_contents()
    chat("#prompt").fill("Three")
    chat.page.reload()
    expect(chat("#prompt")).to_have_value("Three")
    assert chat(".figures").all_text_contents() == shown
    hold_requests(chat)
    with chat.page.expect_request(CHAT) as sent:
        chat("#send").click()
    assert said(body := sent.value.post_data_json)[:4] == before and body | {"messages": 0} == first | {"messages": 0}
    chat.page.reload()  # before any answer
    expect(chat("#prompt")).to_have_value("Three")
    expect(chat(".turn")).to_have_count(4)
    chat("#clear").click()
    chat.page.reload()
    expect(chat("#prompt")).to_have_value("Three")
    expect(chat(".turn")).to_have_count(0)


@pytest.mark.parametrize("stored", ["wrong", "two\nlines", "x" * 200_000], ids=["wrong", "no header", "too long"])
def test_a_stored_key_that_is_wrong_is_asked_for_again(tab, server, stored):
    tab.expected_error = "401"
    tab.page.add_init_script(f"sessionStorage.setItem('octavo.key:/', {json.dumps(stored)})")
    tab.open(server.url)
    expect(tab("#key-error")).to_contain_text("did not accept")
    tab("#key").fill(KEY), tab("#key").press("Enter")
    expect(tab("#health")).to_have_text("Healthy")


def test_a_full_conversation_is_told_to_clear_and_keeps_its_message(chat):
    chat.expected_error = "400"
    chat.add_to_requests(ignore_eos=True)
    chat.send("word " * 8150)
    expect(chat(".figures")).to_contain_text("the context is full, so press Clear")
    chat.send("Short")
    expect(chat("#problem")).to_contain_text("context of 8,192 tokens. Press Clear")
    chat("#clear").click()
    expect(chat("#prompt")).to_have_value("Short")
    expect(chat("#problem")).to_be_hidden()


def test_markdown_is_rendered_html_stays_text_nothing_loads_and_copy_gives_the_source(chat):
    chat.page.context.grant_permissions(["clipboard-read"])
    answer_with(chat, {"reasoning": "Hm."}, {"content": MARKDOWN[:20]}, {"content": MARKDOWN[20:]})
    chat.send("**mine**")
    reply = chat(".model .text")
    expect(reply.locator("pre")).to_have_text("<i>code</i>")
    shown = [reply.locator(tag).all_text_contents() for tag in ("h1", "strong", "ol[start='3'] code", "td.right", "a")]
    assert shown == [["Title"], ["bold"], ["four"], ["2"], ["link", "a picture"]]
    assert MARKUP in reply.text_content() and chat(".user .text").text_content() == "**mine**"
    assert chat("#transcript :is(img, b, i, script, [href^=javascript])").count() == 0
    assert not any("markdown" in url for url in chat.urls if "/static/" not in url)
    for button, expected in (".foot .copy", MARKDOWN), (".code .copy", "<i>code</i>\n"):
        chat(button).click()
        assert chat.page.evaluate("navigator.clipboard.readText()") == expected
    expect(chat(".reasoning")).to_be_hidden()
    chat(".model summary").click()
    expect(chat(".reasoning")).to_be_visible()


def test_the_prompt_gauge_shows_what_is_being_computed_and_not_what_was_cached(chat, server):
    def overview():
        return server.http.get("/v1/overview", headers={"authorization": f"Bearer {KEY}"}).json()

    chat.add_to_requests(max_tokens=1)
    for most in (8100, 32):  # the second time, it is cached
        wait_until(lambda: not overview()["stats"]["prompt_tokens_per_second"], "the rate to fall")
        chat("#clear").click()
        chat.send("gauge " * 8000)
        now = overview()
        assert now["stats"]["prompt_tokens_per_second"] <= most / 2
    now["stats"]["prompt_tokens_per_second"] = 312  # as in the middle of a prompt, which the totals do not count yet
    chat.page.route("**/v1/overview", lambda route: route.fulfill(json=now))
    chat.poll()
    expect(chat("#prompt-rate")).to_have_text("312")


def test_the_chosen_model_shows_its_state_gets_the_messages_and_stays_chosen_after_a_reload(tab, tmp_path):
    save_adapter(load_oracle(model := tiny_model(tmp_path, chat=True)), tmp_path / "lora")
    (models := tmp_path / "models.toml").write_text(
        f'[a]\nmodel = "{model}"\n[b]\nmodel = "{model}"\nlora-modules = "<b>={model}/lora"\nmax-model-len = 512\n'
        f'[c]\nmodel = "{tmp_path}/missing"\n'
    )
    with LiveServer(None, ["--models", models, "--threads", 1]) as live:
        tab.open(live.url)
        expect(tab("#model-choice option")).to_have_text(["a", "b", "<b>", "c (failed)"])
        expect(tab("#health")).to_have_text("Not loaded")
        tab("#model-choice").select_option("c")
        expect(tab("#health")).to_have_text("Failed")
        expect(tab("#model-note")).to_contain_text(re.compile("c cannot be served.*missing"))
        tab("#model-choice").select_option("<b>")
        tab.add_to_requests(max_tokens=2)
        tab.page.reload()
        expect(tab("#model-choice")).to_have_value("<b>")
        tab("#prompt").fill("Hi")
        with tab.page.expect_request(CHAT) as sent:
            tab("#send").click()
        assert sent.value.post_data_json["model"] == "<b>"
        expect(tab("#health")).to_have_text("Loading")
        expect(tab(".figures")).to_contain_text("2 tokens")
        expect(tab("#health")).to_have_text("Healthy")
        expect(tab("#model-note")).to_be_hidden()
        expect(tab.page).to_have_title(re.compile("^b "))
        tab.page.close()


def test_images_are_attached_removed_sent_and_kept_where_the_model_reads_them(chat, server):
    files = [{"name": f"{seed}.png", "mimeType": "image/png", "buffer": picture_file(seed, 9, 9)} for seed in (1, 2)]
    expect(chat("#attach")).to_be_hidden()
    chat.override_overview(server, images=True)
    with chat.page.expect_file_chooser() as chooser:
        chat("#attach").click()
    chooser.value.set_files([*files, {"name": "a.txt", "mimeType": "text/plain", "buffer": b"x"}])
    expect(chat("#problem")).to_have_text("a.txt is not a PNG, JPEG, WebP or GIF image.")
    chat("#attachments button").first.click()
    answer_with(chat, {"content": "So"})
    [[image, text]] = said(chat.send("Look"))
    assert image["image_url"]["url"].startswith("data:image/png;base64,") and text == {"type": "text", "text": "Look"}
    chat.page.reload()
    expect(chat(".user img")).to_have_js_property("naturalWidth", 9)
    assert said(chat.send("Again"))[0] == [image, text]


def drop_large_image(tab):
    """Just more than a tab's storage holds."""
    before = tab("#attachments button").count()
    tab.page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(4 << 20)], "large.png", {type: "image/png"}));
        playground.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }""")
    expect(tab("#attachments button")).to_have_count(before + 1)


def test_a_large_image_that_a_reload_cannot_keep_takes_no_small_one_with_it(chat, server):
    chat.override_overview(server, images=True)
    expect(chat("#attach")).to_be_visible()
    answer_with(chat, {"content": "So"})
    chat.attach(picture_file(1, 9, 9))
    chat.send("Look")
    chat.attach(picture_file(2, 9, 9))
    drop_large_image(chat)
    chat.attach(picture_file(3, 9, 9))
    chat.page.reload()
    expect(chat("#problem")).to_contain_text("1 attached image did not fit")
    assert chat("#attachments img").evaluate_all("all => all.map(image => image.src.length < 9999)") == [True, True]
    expect(chat(".user img")).to_have_count(1)

    drop_large_image(chat)
    chat.send("And these")
    chat.page.reload()
    expect(chat(".user").last).to_contain_text("1 image did not fit")
    expect(chat(".user img")).to_have_count(3)


def test_a_text_model_gets_an_image_chat_without_its_images_and_the_page_says_so(chat, server):
    chat.override_overview(server, images=True)
    expect(chat("#attach")).to_be_visible()
    answer_with(chat, {"content": "So"})
    chat.attach(picture_file(1, 9, 9))
    chat.send("Look")
    chat.attach(picture_file(2, 9, 9))
    chat.page.unroute_all()  # the real model reads no images
    chat.add_to_requests(max_tokens=2)
    chat.poll()
    expect(chat("#model-note")).to_contain_text("does not read images, so it gets this chat without its 1 image.")
    chat("#prompt").fill("Again")
    chat("#send").click()
    expect(chat("#problem")).to_contain_text("does not read images. Remove them from this message")
    chat("#attachments button").click()
    assert said(chat.send("Again")) == ["Look", "So", "Again"]
    expect(chat(".figures").last).to_contain_text("2 tokens")
    expect(chat(".user img")).to_have_count(1)


def test_forgetting_the_key_leaves_nothing_for_the_next(tab, server):
    def enter(key):
        tab("#key").fill(key)
        tab("#key").press("Enter")
        expect(tab("#attach")).to_be_visible()

    tab.expected_error = "401"
    tab.open(server.url)
    expect(tab("#key")).to_be_visible()
    overview = server.http.get("/v1/overview", headers={"authorization": f"Bearer {KEY}"}).json() | {"images": True}
    tab.page.route(
        "**/v1/overview",
        lambda route: route.fulfill(json=overview) if "authorization" in route.request.headers else route.continue_(),
    )
    enter(KEY)
    tab("#options summary").click()
    tab("#system").fill("A secret")
    tab("#stop-at").fill("Another")
    answer_with(tab, {"content": "So"})
    tab.send("One")
    hold_requests(tab)
    tab("#prompt").fill("Unanswered")
    tab("#send").click()
    tab.attach(picture_file(1, 9, 9))
    tab("#prompt").fill("A draft")
    tab("#forget-key").click()
    expect(tab("#key")).to_be_visible()
    assert tab.page.evaluate("Object.keys(sessionStorage)") == []
    enter(OTHER_KEY)
    assert tab(".turn, #attachments img").count() == 0
    answer_with(tab, {"content": "So"})
    assert tab("#prompt").input_value() == ""
    assert said(body := tab.send("Two")) == ["Two"] and "stop" not in body


def test_the_overview_names_no_key_and_splits_nothing_by_key(server):
    def overview(key):
        return server.http.get("/v1/overview", headers={"authorization": f"Bearer {key}"})

    body = {"prompt": "Hi", "max_tokens": 1}
    assert server.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {OTHER_KEY}"}).is_success
    first_name = server.http.get("/v1/usage", headers={"authorization": f"Bearer {KEY}"}).json()["key"]
    for key in KEY, OTHER_KEY:
        assert not any(secret in overview(key).text for secret in (first_name, OTHER_NAME, KEY, OTHER_KEY))
    assert overview(KEY).json()["totals"] == overview(OTHER_KEY).json()["totals"]


def test_a_reload_in_the_middle_of_a_reply_is_no_failure(chat):
    chat.add_to_requests(ignore_eos=True, max_tokens=8000)
    # The page reloads itself at the first token, so that no slow machine lets the reply finish first.
    chat.page.evaluate("""() => new MutationObserver((_, observer) => {
        if (!document.querySelector(".model .text")?.textContent) return;
        observer.disconnect();
        location.reload();
    }).observe(transcript, {subtree: true, childList: true})""")
    chat("#prompt").fill("One")
    with chat.page.expect_navigation():
        chat("#send").click()
    expect(chat(".figures")).to_contain_text("cut off by a reload")
    assert chat(".error:visible").count() == 0

    hold_requests(chat)
    chat("#prompt").fill("Two")
    chat("#send").click()
    chat.page.reload()
    expect(chat("#prompt")).to_have_value("Two")
    assert chat(".error:visible").count() == 0


@pytest.mark.parametrize("ending", ["", 'data: {"error": {"message": "The server is shutting down."}}\n\n'])
def test_a_failure_is_shown_while_the_server_is_away_and_no_longer(chat, ending):
    chat.expected_error = "Failed to load resource"
    chat.page.route("**/v1/overview*", lambda route: route.abort())
    chat.poll()
    expect(chat("#health")).to_have_text("Unreachable")
    begun = 'data: {"choices": [{"delta": {"content": "So"}}]}\n\n'
    chat.page.route(CHAT, lambda route: route.fulfill(body=begun + ending))
    chat.send("One")
    with chat.page.expect_event("requestfailed"):
        chat.poll()
    chat.page.route(CHAT, lambda route: route.abort())
    chat.send("Two")
    expect(chat("#problem")).to_have_text("The connection to the server failed.")
    expect(chat(".model .error")).to_be_visible()

    chat.page.unroute_all()
    chat.poll()
    expect(chat("#health")).to_have_text("Healthy")
    chat.page.clock.fast_forward(6000)
    expect(chat(".error:visible")).to_have_count(0)
    expect(chat(".figures")).to_have_text("cut off by a lost connection")
    expect(chat("#recovery")).to_contain_text("The server is back")
    expect(chat("#prompt")).to_have_value("Two")


def test_another_models_totals_make_no_rate(chat, server):
    totals = dict.fromkeys(["requests", "prompt_tokens", "cached_tokens", "completion_tokens"], 10**9)
    chat.override_overview(server, model="another", totals=totals)
    expect(chat("#model")).to_have_text("another")
    chat.poll()
    expect(chat("#output-rate")).to_have_text("0")
    expect(chat("#output-chart")).to_have_accessible_name(re.compile("peak of 0 "))


@pytest.mark.parametrize("size", [(360, 640), (640, 360), (1280, 500)])
def test_the_input_stays_within_its_card_with_all_that_can_stand_above_it(chat, server, size):
    chat.override_overview(server, images=True)
    expect(chat("#attach")).to_be_visible()
    chat.page.set_viewport_size({"width": size[0], "height": size[1]})
    chat("#options summary").click()
    chat.attach(*(picture_file(seed, 9, 9) for seed in range(6)))
    chat("#prompt").fill("A line\n" * 12)
    card = chat("#playground").bounding_box()
    for part in "#prompt", "#send", "#keys":
        box = chat(part).bounding_box()
        assert (
            box["y"] + box["height"] < card["y"] + card["height"]
            and box["x"] + box["width"] < card["x"] + card["width"]
        )
    assert chat.page.evaluate("document.documentElement.scrollWidth") <= size[0]
