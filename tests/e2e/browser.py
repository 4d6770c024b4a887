"""A tab of Chromium on a real server's page, and the fixtures that make one."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from playwright.sync_api import expect, sync_playwright

from tests.e2e.live import MODEL, PATIENCE, LiveServer
from tests.engine.harness import random_model

KEY = "the-right-key"
OTHER_NAME, OTHER_KEY = "somebody-else", "the-other-key"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>alert(1)</script>'
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
CHAT = "**/v1/chat/completions"

expect.set_options(timeout=60_000)


def tiny_model(folder, chat):
    random_model(folder, vocab_size=49152, max_position_embeddings=8192)
    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), folder)
    config = json.loads(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_text())
    if not chat:
        del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has two keys, a chat template and a bounded pool."""
    keys = f"{KEY}, {OTHER_NAME}: {OTHER_KEY}"
    model = tiny_model(tmp_path_factory.mktemp("chat"), chat=True)
    with LiveServer(model, ["--kv-cache-budget", "32MiB", "--threads", 1], {"OCTAVO_API_KEY": keys}) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


class Tab:
    """A page whose clock the test can move, with a record of what it asked for and complained of."""

    def __init__(self, browser):
        self.page = page = browser.new_page()
        self.urls, self.errors = [], []
        self.expected_error = None
        page.set_default_timeout(PATIENCE * 1000)
        page.clock.install()
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))

    def __call__(self, selector):
        return self.page.locator(selector)

    def open(self, url, key=None):
        self.root = f"{url}/"
        if key:
            self.page.add_init_script(f"sessionStorage.setItem('octavo.key:' + location.pathname, '{key}')")
        self.page.goto(self.root)

    def send(self, text):
        """The body of the request, once its reply has ended."""
        self("#prompt").fill(text)
        with self.page.expect_request("**/completions") as sent:
            self("#prompt").press("Enter")
        expect(self("#send")).to_be_visible()
        return sent.value.post_data_json

    def add_to_requests(self, **fields):
        self.page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))

    def override_overview(self, server, **fields):
        """From the next poll on, the page is told these, whichever model it asks about."""
        overview = server.http.get("/v1/overview", headers={"authorization": f"Bearer {KEY}"}).json() | fields
        self.page.route("**/v1/overview*", lambda route: route.fulfill(json=overview))
        self.poll()

    def attach(self, *contents):
        before = self("#attachments button").count()
        self("#image-files").set_input_files(
            [{"name": "a.png", "mimeType": "image/png", "buffer": content} for content in contents]
        )
        expect(self("#attachments button")).to_have_count(before + len(contents))

    def polls_in_a_minute(self):
        before = len(self.urls)
        self.page.clock.run_for(60_000)
        self.page.evaluate("fetch('health').then(reply => reply.text())")  # any poll was sent before this
        return sum(url.endswith("/v1/overview") for url in self.urls[before:])

    def poll(self):
        self.page.clock.fast_forward(2000)


@pytest.fixture
def tab(browser):
    tab = Tab(browser)
    yield tab
    tab.page.close()
    assert [url for url in tab.urls if not url.startswith(tab.root)] == []
    assert [text for text in tab.errors if not (tab.expected_error and tab.expected_error in text)] == []


@pytest.fixture
def chat(tab, server):
    tab.open(server.url, KEY)
    expect(tab("#health")).to_have_text("Healthy")
    return tab
