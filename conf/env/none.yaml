# No environment: the model gives one reply to each prompt.
name: none
