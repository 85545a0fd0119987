import sys

# `python -m` puts the working folder first on the path, where a library could import a file of a stranger's run.
if not sys.flags.safe_path:
    del sys.path[0]

from relode.cli import main

raise SystemExit(main())
