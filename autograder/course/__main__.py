"""The course authors' commands: `python -m autograder.course notebooks|site|bundle`."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m autograder.course", description=__doc__)
    parser.add_argument("what", choices=["notebooks", "site", "bundle"])
    parser.add_argument("out", type=Path, help="the folder or zip file to write")
    args = parser.parse_args()
    if args.what == "notebooks":
        from autograder.course.notebooks import write_notebooks

        write_notebooks(args.out)
    elif args.what == "site":
        from autograder.course.site import build_site

        build_site(args.out)
    else:
        from autograder.course.bundle import build_bundle

        build_bundle(args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
