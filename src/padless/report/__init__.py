"""Reports on runs: the table and HTML page of `padless report` and of a sweep, and the W&B workspace."""
