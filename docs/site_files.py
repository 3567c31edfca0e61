"""MkDocs hooks. The site has the layout of the repository, so that one link works in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files, set_exclusions

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "CHANGELOG.md", "docs/*.md", "design/*.md")
LINKED = ("docs/images/*", "examples/*.py", "benchmarks/*.py")


def on_files(files, config):
    from_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in PAGES + LINKED for path in ROOT.glob(pattern))
    files = Files([*from_theme, *(File(path, str(ROOT), config.site_dir, False) for path in paths)])
    set_exclusions(files, config)
    return files
