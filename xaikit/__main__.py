"""`python -m xaikit`."""

from xaikit.cli.main import main

main()
