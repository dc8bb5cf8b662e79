import sys

from jsvm.cli import main

sys.exit(main())
