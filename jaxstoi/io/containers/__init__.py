"""Files that hold many recordings, and reading one of those in place. No module imports pandas."""
