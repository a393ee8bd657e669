"""The page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")

PROBE = """<script>
const box = document.getElementById("search");
const search = (query) => {
  box.value = query;
  box.dispatchEvent(new Event("input"));
  const rows = [...document.querySelectorAll("#tree .leaf")];
  return rows.filter((row) => row.checkVisibility()).length;
};
document.title = JSON.stringify({
  hits: ["blocks.4.bias", "DETACHED", "no such name"].map(search),
  injected: document.querySelectorAll("img, main script").length,
  drawings: document.querySelectorAll("svg .cut").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  background: getComputedStyle(document.body).backgroundColor,
  text: document.body.innerText,
});
</script>"""


def in_browser(page, folder, *flags):
    (folder / "page.html").write_text(page + PROBE, encoding="utf-8")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", *quiet, *flags]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    command = [
        BROWSER,
        *options,
        f"--user-data-dir={folder}/profile",
        "--dump-dom",
        folder / "page.html",
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom, re.DOTALL)[1]))


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("dark", [False, True])
def test_the_page_works(report, tmp_path, dark):
    seen = in_browser(report.to_html(), tmp_path, *["--force-dark-mode"] * dark)
    assert seen["hits"] == [1, 2, 0] and seen["injected"] == 0 and not seen["overflows"]
    assert seen["drawings"] == len(report.groups) == 3
    assert (seen["background"] == "rgb(255, 255, 255)") != dark
    assert "<img src=x" in seen["text"] and "<script>alert(2)" in seen["text"]


def test_the_page_needs_nothing_else(report):
    assert not re.search(r"https?:|<link|@import|url\(|<[^>&]* src=", report.to_html())


def test_a_notebook_gets_the_page_in_a_frame(report):
    frame = re.fullmatch(r'<iframe [^<>]*srcdoc="([^"]*)"[^<>]*></iframe>', report._repr_html_())
    assert html.unescape(frame[1]) == report.to_html()
