import html
import json
import os
import re
import subprocess

import pytest

from tests.programs import needs

# Appended to the page, which has no script of its own, to report what the browser made of it.
PROBE = """<script>addEventListener("load", () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const within = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const box = (element) => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({
    heading: document.querySelector("h1").textContent,
    config: document.querySelector("#config").textContent,
    verdict: document.querySelector("#verdict").textContent,
    recommended: all(".recommended").map((row) => row.cells[2].textContent),
    fetched: performance.getEntriesByType("resource").length,
    linked: all("[src], [href]:not([href^='data:']), script").length - 1,
    overflows: document.documentElement.scrollWidth > innerWidth,
    clipped: all("svg text, svg circle").filter((e) => !within(box(e), box(e.closest("svg")))).length,
    heights: all(".series", all("svg")[0]).map((series) => all("circle", series).map((e) => -box(e).top)),
    plots: all("svg").filter((svg) => box(svg).height > 200).length,
  });
})</script>"""


@needs("chromium")
def test_a_browser_draws_the_curves_from_the_one_file(cli, documents, model_config, tmp_path):
    model = model_config.rename(tmp_path / "<img src=x>&amp;.json")
    page = tmp_path / "plan.html"
    plan = cli("plan", documents, "--model", model, "--gpu-size", "16MiB", "--html", page, "--json")
    page.write_text(page.read_text() + PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--window-size=500,900"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    dom = subprocess.check_output(["chromium", *flags, "--dump-dom", page.as_uri()], text=True, timeout=180)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    heights = [height for series in seen.pop("heights") for height in series]
    rates = [option["hit_rate"] for curve in plan["curves"].values() for option in curve]
    scaled = [
        min(rates) + (h - min(heights)) / (max(heights) - min(heights)) * (max(rates) - min(rates))
        for h in heights
    ]
    assert scaled == pytest.approx(rates, abs=0.005)
    assert seen == {
        "heading": f"Cache plan for {model}",
        "config": plan["config"],
        "recommended": [f"{plan['recommended']['hit_rate']:.1%}"],
        "verdict": plan["comparison"]["verdict"],
        "fetched": 0,
        "linked": 0,
        "overflows": False,
        "clipped": 0,
        "plots": 2,
    }
