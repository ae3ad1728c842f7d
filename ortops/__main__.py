import sys

from ortops.cli import main

sys.exit(main())
