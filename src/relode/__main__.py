import sys

from relode.cli import main

sys.exit(main())
