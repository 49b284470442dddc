# The fastest layout for which the loaded model passes a self-check.
name: auto
