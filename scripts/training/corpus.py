"""The command `python -m scripts.training.corpus`, which is the same as `python -m scripts.demo.corpus`."""

from scripts.demo.corpus import main

if __name__ == "__main__":
    main()
