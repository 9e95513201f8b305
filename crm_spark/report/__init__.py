"""Results as people read them: terminal tables, plots and the review page."""
