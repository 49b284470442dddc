# One reply to each prompt.
name: none
