"""`dp-lessons status [DIR]`"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="DIR", help="your course folder (default: here, or ./work)"
    )


def run(args: argparse.Namespace) -> int:
    from dp_lessons.workspace.overview import status

    print(status(args.folder))
    return 0
