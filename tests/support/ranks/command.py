"""`python -m ortops`, with this package's settings for ranks that share a GPU."""

import sys

from ortops.cli import main

sys.exit(main())
