"""Lets `python -m badbatch` stand for the command, where that is not on the path."""

import sys

from badbatch.cli import main

sys.exit(main())
