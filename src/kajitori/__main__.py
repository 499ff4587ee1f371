"""`python -m kajitori`."""

from kajitori.cli import main

raise SystemExit(main())
