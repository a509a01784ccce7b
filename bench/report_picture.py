"""Remakes docs/report.png, the README's picture, from examples/report.yaml. Needs Debian's chromium and pngquant."""

import subprocess
import tempfile
from pathlib import Path

from reference.browser import chromium
from reference.runs import ROOT, answer

# The page, down to the first model's charts.
BOTTOM = "document.querySelector('section').getBoundingClientRect().bottom + 20"


def main() -> None:
    picture = ROOT / "docs" / "report.png"
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        page = Path(folder) / "report.html"
        answer("report", ROOT / "examples" / "report.yaml", "--out", page)
        if faults := browser.open(page, width=1180):
            raise SystemExit("\n".join(faults))
        screenshot = browser.screenshot(0, round(browser.evaluate(BOTTOM)))
    # A palette makes it a quarter of the size.
    reduced = subprocess.run(["pngquant", "--nofs", "128", "-"], input=screenshot, stdout=subprocess.PIPE, check=True)
    picture.write_bytes(reduced.stdout)
    print(f"Wrote {picture}, {picture.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
