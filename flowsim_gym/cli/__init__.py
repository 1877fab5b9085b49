"""The flowsim command: argument parsing and printing."""
