"""Drives Debian's headless Chromium over its debugging pipe, so it needs no driver and no port."""

import base64
import json
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

PATIENCE_SECONDS = 120
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Containers run as root, where the sandbox cannot start. Only our own pages are opened.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--disable-lcd-text",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Browser:
    def __init__(self, commands: int, replies: int) -> None:
        self._commands, self._replies = commands, replies
        self._received = bytearray()
        self._events: list[Json] = []
        self._calls = 0
        self._session: Json = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", targetId=target["targetId"], flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def _receive(self) -> Json:
        while (end := self._received.find(b"\0")) < 0:
            is_ready = select.select([self._replies], [], [], PATIENCE_SECONDS)[0]
            if not (chunk := os.read(self._replies, 1 << 20) if is_ready else b""):
                raise RuntimeError("Chromium stopped answering")
            self._received += chunk
        message: Json = json.loads(self._received[:end])
        del self._received[: end + 1]
        if "method" in message:
            self._events.append(message)
        return message

    def call(self, method: str, **parameters: object) -> Json:
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": parameters, **self._session}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._calls:
            pass
        if "error" in reply:
            raise RuntimeError(f"{method}: {reply['error']}")
        result: Json = reply["result"]
        return result

    def evaluate(self, expression: str) -> Any:
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        if "exceptionDetails" in result:
            raise RuntimeError(result["result"].get("description"))
        return result["result"].get("value")

    def resize(self, width: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    def open(self, page: Path, width: int = 1280) -> list[str]:
        """Returns all that the page did wrong: its requests, and what it put on the console."""
        self.resize(width)
        self._events.clear()
        self.call("Page.navigate", url=page.resolve().as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        self.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
        faults = []
        for event in self._events:
            method, details = event["method"], event["params"]
            if method == "Network.requestWillBeSent":
                url = details["request"]["url"]
                if url != page.resolve().as_uri() and not url.startswith("data:"):
                    faults.append(f"request: {url}")
            elif method in ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"):
                faults.append(f"console: {json.dumps(details)}")
        return faults

    def screenshot(self, top: float, height: float) -> bytes:
        clip = {"x": 0, "y": top, "width": self.evaluate("innerWidth"), "height": height, "scale": 1}
        return base64.b64decode(self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])


@contextmanager
def chromium() -> Iterator[Browser]:
    if shutil.which("chromium") is None:
        raise RuntimeError("Chromium is missing; Debian's package is `chromium`")
    (its_input, commands), (replies, its_output) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # It reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", *FLAGS]
        process = subprocess.Popen(
            [*command, f"--user-data-dir={profile}"], stdin=its_input, stdout=its_output, stderr=subprocess.DEVNULL
        )
        os.close(its_input)
        os.close(its_output)
        try:
            yield Browser(commands, replies)
        finally:
            process.terminate()
            process.wait()
            os.close(commands)
            os.close(replies)
