"""Fills CARD.md as kernel-builder does."""

import ast

import jinja2

from project import Project, ProjectError


def render(project: Project) -> str:
    path = project.root / "CARD.md"
    # The builder leaves an unknown variable blank. Here it is an error.
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    try:
        return environment.from_string(path.read_text(encoding="utf-8")).render(
            repo_id=project.repo_id,
            version=project.version,
            license=project.license.lower(),
            functions=[name for name in exports(project) if name != "layers"],
            has_benchmark=(project.root / "benchmarks" / "benchmark.py").is_file(),
        )
    except (OSError, jinja2.TemplateError) as error:
        raise ProjectError(f"cannot fill {path}: {error}") from error


def exports(project: Project) -> list[str]:
    """The package's `__all__`, read without importing it."""
    path = project.package / "__init__.py"
    for statement in ast.parse(path.read_bytes(), path).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List() as names):
                return ast.literal_eval(names)
    raise ProjectError(f"{path} must assign a literal list to __all__: kernel-builder reads no other form")
