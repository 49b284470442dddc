# Generate on vLLM servers. `padless serve` starts one.
name: vllm
url: http://127.0.0.1:8000
