"""`python -m flowsim_gym`, which is how `torchrun` starts the `flowsim` command."""

from flowsim_gym.cli.main import main

if __name__ == "__main__":
    main()
