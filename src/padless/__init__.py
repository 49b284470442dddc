"""Post-train language models without computing padding."""
