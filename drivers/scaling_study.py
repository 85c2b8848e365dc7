"""Run a scaling study of a built-in model or of your own. It launches its own runs, so start it without mpiexec.

    python drivers/scaling_study.py --model heat --size 256 --ranks 1,2,4 --plot strong.png
    python drivers/scaling_study.py --study weak --model poisson --size 128 --layouts 1x1,1x2,2x2
    python drivers/scaling_study.py --study mesh --model my_model.py:build --sizes 64,128,256

It takes the options of `matfree scaling`, which --help lists.
"""

import sys

from matfree import cli


def main(argv: list[str] | None = None) -> int:
    return cli.main(argv, command="scaling")


if __name__ == "__main__":
    sys.exit(main())
