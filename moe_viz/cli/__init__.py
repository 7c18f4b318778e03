"""The `moe-viz` command. Torch is imported inside the commands, so that `--help` answers at once."""
