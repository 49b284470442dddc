"""The engine that generates on vLLM servers. It speaks HTTP, and never imports vLLM."""
