"""The course authors' commands: `python -m autograder.course notebooks|site|bundle`."""

import argparse
from pathlib import Path

from autograder.course.bundle import build_bundle
from autograder.course.notebooks import write_notebooks
from autograder.course.site import build_site


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m autograder.course", description=__doc__)
    parser.add_argument("what", choices=["notebooks", "site", "bundle"])
    parser.add_argument("out", type=Path, help="the folder or zip file to write")
    args = parser.parse_args()
    builders = {"notebooks": write_notebooks, "site": build_site, "bundle": build_bundle}
    builders[args.what](args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
