# A built-in task of 120 short notes, generated from `seed`: name the city that a note mentions. It has its
# own, smaller defaults.
source: cities
