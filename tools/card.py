"""Fills CARD.md as kernel-builder does."""

import jinja2

from project import Project, ProjectError
from source import Module


def render(project: Project) -> str:
    path = project.root / "CARD.md"
    exports = Module(project.package / "__init__.py").exports()
    # The builder leaves an unknown variable blank. Here it is an error.
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    try:
        return environment.from_string(path.read_text(encoding="utf-8")).render(
            repo_id=project.repo_id,
            version=project.version,
            license=project.license.lower(),
            functions=[name for name in exports if name != "layers"],
            has_benchmark=(project.root / "benchmarks" / "benchmark.py").is_file(),
        )
    except (OSError, jinja2.TemplateError) as error:
        raise ProjectError(f"cannot fill {path}: {error}") from error
