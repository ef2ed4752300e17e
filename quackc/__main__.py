"""`python -m quackc`."""

from quackc.cli import main

main(prog_name="quackc")
