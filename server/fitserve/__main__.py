"""`python -m fitserve` is `serve`."""

from fitserve.cli.main import main

if __name__ == "__main__":
    main()
