# The fastest layout that the loaded model passes a self-check for.
name: auto
