"""The work that several commands share. Each stage takes its own settings, from `config.stages`."""
