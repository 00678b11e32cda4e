"""The command: its subcommands, and Hydra's part in reading their settings."""
