"""Takes docs/report.png from the report of a job that really hangs: python -m tests.docs.screenshot"""

import shutil
import tempfile
from pathlib import Path

from tests.support.browser import chromium
from tests.support.command import SCRIPT, hanging_job, unhang

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="job-") as folder, chromium() as browser:
        shutil.copy(SCRIPT, folder)
        argv, env = hanging_job(4)
        options = ("--on-hang", "stop", "--html", "report.html")
        result = unhang("run", *options, "--", *argv, cwd=folder, UNHANG_STATE_DIR=folder, **env)
        assert result.returncode == 124, result.stderr
        page = browser.new_page(viewport={"width": 960, "height": 600}, device_scale_factor=1.5)
        page.goto(Path(folder, "report.html").as_uri())
        last = page.locator("#collectives").bounding_box()
        area = {"x": 0, "y": 0, "width": 960, "height": last["y"] + last["height"] + 20}
        page.screenshot(path=Path(__file__).parents[2] / "docs" / "report.png", full_page=True, clip=area)
