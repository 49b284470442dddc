# A built-in task, generated from `seed`: name the city that a note mentions.
# Its own batch sizes, rates and limits stand beside each default, under `cities`.
source: cities
