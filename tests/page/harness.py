"""Our real server on loopback, and a user at its page."""

import asyncio
import json
import threading
import time
from dataclasses import replace

from playwright.sync_api import expect

from forerun.server import listener
from tests.support.scripted import Scripted
from tests.support.serving import app_for

ENDLESS = "Once upon a time, " + "and so on, " * 500
"""A reply that, said slowly, is still running whatever the test does meanwhile."""


class Director(Scripted):
    """Says `ENDLESS` slowly, and any other line at full speed."""

    def __init__(self, model):
        super().__init__(model)
        prepare = model.prepare

        def paced(query):
            slow = self.lines[:1] == [ENDLESS]
            answer = prepare(query)
            if slow:
                advance = answer.constraint.advance
                answer.constraint.advance = lambda token: time.sleep(0.008) or advance(token)
            return answer

        model.prepare = paced


class Site:
    """A server that can vanish, as a killed one does, and come back on the same port."""

    def __init__(self, model):
        self.model, self.port = model, 0
        self._app = app_for(model)
        self.start()

    def start(self):
        socket = listener.listen(replace(self.model.settings, port=self.port))
        self.port, self.url = socket.getsockname()[1], listener.address(socket)
        self._server = listener.make_server(self._app)
        running = threading.Event()

        async def serve():
            self._loop = asyncio.get_running_loop()
            running.set()
            with socket:
                await self._server.serve([socket])

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),))
        self._thread.start()
        running.wait()

    def vanish(self):
        def cut():
            self._server.should_exit = True
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()

        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(cut)
            self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.vanish()


class User:
    """Finds things as a screen reader does, by role and name. `sent` has the page's request bodies."""

    def __init__(self, page):
        self.page, self.sent = page, []
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.replies = page.locator("article.reply")
        self.reply = self.replies.last
        self.answer = self.reply.locator("> .markdown")
        self.notices = page.get_by_role("alert")
        self.listed = page.get_by_role("navigation").get_by_role("link")
        page.on("request", lambda request: request.post_data and self.sent.append(request.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def press(self, name):
        self.button(name).click()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def ask(self, text):
        self.send(text)
        self.wait()

    def configure(self, fields):
        self.press("Settings")
        for label, value in fields.items():
            self.page.get_by_label(label).fill(str(value))
        self.press("Save")

    def download(self, name):
        with self.page.expect_download() as started:
            self.press(name)
        return started.value.suggested_filename, started.value.path().read_text("utf-8")

    def exported(self):
        return json.loads(self.download("Export all as JSON")[1])

    def stored(self):
        """What is in the browser's database, once the page's writes so far are done."""
        return self.page.evaluate("import('./page/database.js').then((database) => database.readAll())")

    def wait_until_stored(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self.stored()):
            assert time.monotonic() < deadline, "it was never stored"
