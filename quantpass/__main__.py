import sys

from quantpass.tools.cli import main

sys.exit(main())
