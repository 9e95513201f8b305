"""From bytes to a `Table`: files, catalog tables, delimited text and Vowpal Wabbit's formats."""
