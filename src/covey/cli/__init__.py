"""The `covey` command: one file for each subcommand, and what they share."""

import gc

gc.set_threshold(50_000)  # at the default, collections take a fifth of the time that imports do
