"""Starting vLLM for a run. It is another program here, and is never imported."""
