"""Runs the `lit-data` command as `python -m lit_data`."""

from lit_data.cli.main import main

if __name__ == "__main__":
    main()
