"""The page, in a real browser."""

import html
import json
import os
import random
import re
import shutil
import subprocess

import pytest
import torch

import gradwalk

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
  cells: document.querySelectorAll("#errors span.cell").length,
  hot_cells: document.querySelectorAll("#errors .level2, #errors .level3").length,
  // For each strip of the history that can be seen, where it turns red, as a share of its width.
  strips: [...document.querySelectorAll("#history canvas")]
    .filter((canvas) => canvas.checkVisibility())
    .map((canvas) => {
      const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, 1).data;
      const red = pixels.findIndex((value, at) => at % 4 === 0 && value > 200 && pixels[at + 1] <
      60);
      return [canvas.parentNode.title.split(":")[0], red < 0 ? null : red / pixels.length];
    }),
  marks: [...document.querySelectorAll("#history .curve .mark")].map((mark) => mark.style.left),
  code: [...document.querySelectorAll(".card code")].map((code) => code.textContent),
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
    env = {**os.environ, "LD_PRELOAD": ""}  # Chromium hangs under the sanitizers' libraries
    dom = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=True, env=env
    ).stdout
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


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_long_run_of_a_large_model_stays_readable(tmp_path):
    layer = torch.nn.Linear(1, 1)
    stored = json.loads(gradwalk.audit(layer, lambda: layer(torch.ones(1)).detach()).to_json())
    steps = [*range(512, 100_000, 512), 100_000]
    norms = {
        f"layers.{number}.{part}": [random.uniform(0.5, 2) for _ in steps]
        for number in range(200)
        for part in ("q", "k", "v", "up", "down")
    }
    norms["layers.117.up"] = [float(step < 50_000) for step in steps]
    norms["frozen"] = [0.0] * len(steps)
    stored["history"] = {
        "steps": steps,
        "loss": norms["layers.0.q"],
        "gradient_norm": norms["layers.0.k"],
        "gradient_norms": norms,
    }
    stored["groups"][0] |= {"step": 50_000, "fix": "Write `x = <b>`."}
    page = gradwalk.Report.from_json(json.dumps(stored)).to_html()
    seen = in_browser(page, tmp_path)
    assert "frozen" not in dict(seen["strips"])
    assert len(seen["strips"]) < 12 and len(page) < 100_000 and not seen["overflows"]
    assert {name: at for name, at in seen["strips"] if at} == {"up": pytest.approx(0.5, abs=0.01)}
    assert [float(mark[:-1]) for mark in seen["marks"]] == [pytest.approx(50, abs=0.5)] * 2
    assert "x = <b>" in seen["code"] and "`" not in seen["text"]
