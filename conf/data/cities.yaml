# A built-in toy dataset of 120 short notes, generated from `seed`. The model must name the city that a note
# mentions. Batch sizes and length limits are smaller by default with it.
source: cities
