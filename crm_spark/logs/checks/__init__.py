"""From a log to findings. `validation.validate_log` runs them all."""
