"""Open a report in Chromium, which reaches no network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

needs_browser = pytest.mark.skipif(
    not os.environ.get("ASRKIT_TEST_BROWSER"),
    reason="install chromium, and set ASRKIT_TEST_BROWSER",
)
PROBE = """<meta charset="utf-8"><iframe src="%s"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify((() => { %s })());
};
</script>"""


def run_in_page(report, script):
    """What `script` returns. It has the report as `page`, and `all(selector)`."""
    (probe := report.with_name("probe.html")).write_text(PROBE % (report.name, script))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [shutil.which("chromium"), *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={report.with_name('profile')}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", probe]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout, re.DOTALL)[1]))
