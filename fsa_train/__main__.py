"""The entry point of `python -m fsa_train`, which is how `torchrun` starts a command."""

from fsa_train.cli.main import main

if __name__ == "__main__":
    main()
