"""Several engines behind one address, on Ray Serve: python -m serve.replicas [MODEL] --num-replicas N [flags]."""

from serve.app import main

if __name__ == "__main__":
    main(replicated=True)
