"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from proofs import tables
from tests.api.harness import BACKENDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^(?:<!-- (needs: cuda|not run) -->\n+)?```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page, *marks):
    """The page's Python, and its blocks of narrowcast commands as Python that runs them."""
    blocks = []
    for mark, language, code in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if mark in marks and language == "python":
            blocks.append(code)
        elif mark in marks and code.startswith("narrowcast "):
            blocks.append(f"import subprocess; subprocess.run(['bash', '-ec', {code!r}], check=True)")
    return blocks


def stand_in_for_large_models(page, folder):
    """Tiny folders under the Hub ids that the guides name. A folder of that name is taken before the Hub is asked."""
    text = page.read_text(encoding="utf-8")
    if (name := "Qwen/Qwen3-0.6B-FP8") in text:
        from tests.checkpoint.models import save_in_deepseek_layout

        save_in_deepseek_layout(folder / name)
    if (name := "stable-diffusion-v1-5/stable-diffusion-v1-5") in text:
        from tests.checkpoint.pipelines import save_pipeline

        save_pipeline(folder / name)
    if (name := "flux1-dev.safetensors") in text:
        from tests.layouts.samples import save_denoiser

        save_denoiser(folder / name)


def run(blocks, folder):
    # From a file, since examples may start processes or read their own source.
    script = folder / "examples.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    scripts = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PATH": scripts}
    finished = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def pages(mark):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page, mark)], ids=lambda page: page.name)


@pages("")
def test_examples_run(page, tmp_path):
    stand_in_for_large_models(page, tmp_path)
    run(examples(page, ""), tmp_path)


@pages("needs: cuda")
def test_cuda_examples_run(page, tmp_path):
    if BACKENDS["cuda"].absence:
        pytest.skip(BACKENDS["cuda"].absence)
    run(examples(page, "", "needs: cuda"), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_generated_tables_are_current():
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.rewritten(page) == page, "run: python -m proofs.tables"
