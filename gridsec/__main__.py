"""`python -m gridsec`, the form that torchrun and SLURM jobs call."""

import sys

from gridsec.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
