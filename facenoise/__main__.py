"""The entry point for `python -m facenoise`, which is the form that torchrun can start."""

from facenoise.cli import main

if __name__ == "__main__":
    main()
