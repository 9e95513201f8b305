"""Reading a log, giving its columns their roles, checking it and splitting it."""
