# MERGED: write this package's docstring
