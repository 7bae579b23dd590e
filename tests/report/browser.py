"""Headless Chromium, driven through a pipe by its DevTools protocol. Clicks and keys are real input."""

import base64
import json
import os
import select
import subprocess

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # A sandboxed frame keeps its sandbox but stays in its page's process, where one session can read it.
    "--disable-features=IsolateSandboxedIframes",
]
_HELPERS = """
var all = (selector, within = document) => [...within.querySelectorAll(selector)];
var box = element => element.getBoundingClientRect();
var seen = selector => all(selector).filter(each => each.checkVisibility());
"""
# Only so that a browser which hangs fails its test.
_PATIENCE_S = 120


class Browser:
    def __init__(self, program, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        # Chromium reads commands from descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*shell, program, *_FLAGS, *as_root, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._unread, self._count, self._session, self._tab, self._frame = b"", 0, {}, None, {}
        self.events = []

    def close(self):
        self._session = {}
        self.send("Browser.close")
        self._process.communicate(timeout=_PATIENCE_S)

    def send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._read()).get("id") != self._count:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "Chromium hangs"
            more = self._process.stdout.read(2**16)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def _load(self, method, **params):
        self.events.clear()
        self.send(method, **params)
        while not self.named("Page.loadEventFired"):
            self._read()

    def named(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, fragment="", *, width=1280, media="screen", scheme="light", script=True):
        """In a new tab, so that nothing is left of the last page."""
        self._session, self._frame = {}, {}
        if self._tab:
            self.send("Target.closeTarget", targetId=self._tab)
        self._tab = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.send("Target.attachToTarget", targetId=self._tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.send("Emulation.setEmulatedMedia", media=media if media == "print" else "", features=features)
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        self.send("Emulation.setScriptExecutionDisabled", value=not script)
        self._load("Page.navigate", url=path.resolve().as_uri() + fragment)
        return self

    def reload(self):
        self._load("Page.reload")

    def enter_frame(self):
        """The frame must lie at the page's top left corner, for clicks to find their place."""
        [child] = self.send("Page.getFrameTree")["frameTree"]["childFrames"]
        world = self.send("Page.createIsolatedWorld", frameId=child["frame"]["id"])
        self._frame = {"contextId": world["executionContextId"]}

    def value(self, expression):
        answer = self.send(
            "Runtime.evaluate",
            expression=_HELPERS + expression,
            returnByValue=True,
            awaitPromise=True,
            **self._frame,
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        """`expression` of each visible element, which it calls `it`."""
        return self.value(f"seen({json.dumps(selector)}).map(it => {expression})")

    def texts(self, selector):
        return self.each(selector, "it.innerText")

    def widths(self, selector):
        return self.each(selector, "box(it).width")

    def click(self, selector):
        x, y = self.value(
            f"var [it] = seen({json.dumps(selector)}); it.scrollIntoView({{block: 'center'}});"
            "var [place] = it.getClientRects(); [place.x + place.width / 2, place.y + place.height / 2]"
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key, code, **more):
        for kind in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, **more)

    def type(self, selector, text):
        self.click(selector)
        self.value("document.activeElement.select()")
        self.send("Input.insertText", text=text)

    def choose(self, selector, value):
        self.value(
            f"var [it] = seen({json.dumps(selector)}); it.value = {json.dumps(value)};"
            "it.dispatchEvent(new Event('change'))"
        )

    def pdf(self):
        """With a print dialog's defaults, which leave backgrounds out."""
        return base64.b64decode(self.send("Page.printToPDF")["data"])

    def complaints(self):
        """Errors of the script, and whatever the content security policy refused."""
        entries = [each["entry"] for each in self.named("Log.entryAdded")]
        errors = [entry["text"] for entry in entries if entry["level"] == "error"]
        return errors + self.named("Runtime.exceptionThrown")

    def fetched(self):
        """Apart from the page itself."""
        addresses = [each["request"]["url"] for each in self.named("Network.requestWillBeSent")]
        return [address for address in addresses[1:] if not address.startswith("data:")]
