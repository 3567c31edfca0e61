"""A built wheel and a git URL both install, and run the README's examples outside the checkout.

Building needs a package index, so this is `make test-install` and not part of `make test`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], check=True, text=True, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_readme(source, tmp_path):
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source distribution
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    example = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL))
    script = f"{example}\nprint(hp.__file__)"
    output = python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).stdout
    assert output.splitlines()[-1] == str(site / "hijax_params" / "__init__.py")
    assert (site / "hijax_params" / "py.typed").exists()
