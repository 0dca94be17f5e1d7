"""The command `python -m serve.replicas`. Its code is in serve/ray."""

from serve.ray.launch import main

if __name__ == "__main__":
    main()
