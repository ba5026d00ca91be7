import sys

from metalsafe.commands.cli import main

if __name__ == "__main__":
    sys.exit(main())
