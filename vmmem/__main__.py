import sys

# `python -m` puts the current folder first on the path. A csv.py there is the user's program's, and
# must not be imported in place of the standard library's.
if not sys.flags.safe_path:
    del sys.path[0]

from vmmem.cli import main

sys.exit(main())
