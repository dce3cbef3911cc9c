"""`python -m celerybus`"""

from celerybus.cli import main

main(prog_name="celerybus")
