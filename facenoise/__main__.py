"""`python -m facenoise`, which torchrun can start."""

from facenoise.cli import main

if __name__ == "__main__":
    main()
