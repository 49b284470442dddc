# AdamW with its moments in 8 bits, which need about a quarter of the memory. It needs bitsandbytes.
name: adamw_8bit
