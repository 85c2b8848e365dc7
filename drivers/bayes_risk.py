"""Estimate the Bayes risk of a built-in model, of your own, or of matrices in files.

    mpiexec -n 2 python drivers/bayes_risk.py --model heat --size 256                   # the ranks share the columns
    mpiexec -n 2 python drivers/bayes_risk.py --model heat --size 256 --backend petsc   # PETSc splits the rows

It takes the options of `matfree risk`, which --help lists.
"""

import sys

from matfree import cli


def main(argv: list[str] | None = None) -> int:
    return cli.main(argv, command="risk")


if __name__ == "__main__":
    sys.exit(main())
