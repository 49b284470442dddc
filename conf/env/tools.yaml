# Your own tools, as TRL takes them. Set env.path to a file with an environment class or a list `tools`.
name: tools
