"""`dp-lessons reset LESSON`"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lesson", help="a number such as 02, a name, or a notebook's path")
    parser.add_argument("--dir", type=Path, help="your course folder (default: here, or ./work)")


def run(args: argparse.Namespace) -> int:
    from dp_lessons.workspace.notebook_files import find_notebook, reset

    notebook = find_notebook(args.lesson, args.dir)
    kept = reset(notebook)
    print(f"{notebook} is fresh." + (f" Your copy, as last saved, is {kept}." if kept else ""))
    print(
        "If it is open in JupyterLab, that tab still has your work, saved or not:\n"
        "  1. To keep unsaved work, choose File > Save Notebook As, with a new name.\n"
        f"  2. Open {notebook.name} again, or choose File > Reload Notebook from Disk.\n"
        "  3. Choose Kernel > Restart Kernel. Until then, the checks see your old answers."
    )
    return 0
