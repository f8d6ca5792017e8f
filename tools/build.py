"""Writes build/torch-<backend> for each backend in build.toml, with neither Nix nor Rust."""

import argparse
import sys
from pathlib import Path

import variants
from project import ROOT, Project, ProjectError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=ROOT, help="the folder with build.toml (default: this checkout)")
    parser.add_argument("--out", type=Path, help="where the variants go (default: SOURCE/build)")
    args = parser.parse_args()
    try:
        build = variants.render(Project.open(args.source))
        written = variants.write(build, args.out or args.source / "build")
    except (ProjectError, OSError) as error:
        sys.exit(f"build failed: {error}")
    for variant in written:
        print(f"built {variant}")


if __name__ == "__main__":
    main()
