"""The web page's conversation: what is sent, what is shown, and what a reload keeps."""

# ruff: noqa: F811

import json
import re

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import CHAT, KEY, MARKUP, browser, chat, server, tab, tiny_model  # noqa: F401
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


def test_the_chosen_model_gets_the_messages_and_a_reload_keeps_the_choice(tab, tmp_path):
    save_adapter(load_oracle(model := tiny_model(tmp_path, chat=True)), tmp_path / "lora")
    (models := tmp_path / "models.toml").write_text(
        f'[a]\nmodel = "{model}"\n[b]\nmodel = "{model}"\nlora-modules = "<b>={model}/lora"\nmax-model-len = 512\n'
    )
    with LiveServer(None, ["--models", models, "--threads", 1]) as live:
        tab.open(live.url)
        expect(tab("#model-choice option")).to_have_text(["a", "b", "<b>"])
        tab("#model-choice").select_option("<b>")
        tab.add_to_requests(max_tokens=2)
        tab.page.reload()
        expect(tab("#model-choice")).to_have_value("<b>")
        assert tab.send("Hi")["model"] == "<b>"
        expect(tab(".figures")).to_contain_text("2 tokens")
        expect(tab.page).to_have_title(re.compile("^b "))
        tab.page.close()


def test_images_are_attached_removed_sent_and_kept_where_the_model_reads_them(chat, server):
    files = [{"name": f"{seed}.png", "mimeType": "image/png", "buffer": picture_file(seed, 9, 9)} for seed in (1, 2)]
    expect(chat("#attach")).to_be_hidden()
    seeing = server.http.get("/v1/overview", headers={"authorization": f"Bearer {KEY}"}).json() | {"images": True}
    chat.page.route("**/v1/overview", lambda route: route.fulfill(json=seeing))
    chat.poll()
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

    chat("#image-files").set_input_files([files[0] | {"buffer": bytes(9 << 20)}])
    expect(chat("#attachments button")).to_have_count(1)
    chat.page.reload()
    expect(chat("#problem")).to_contain_text("did not fit")
    expect(chat(".user").first).to_contain_text("1 image did not fit")
