"""Images, up to the point where a model needs their pixels.

identity     how an image is named in a message's text, and in a sequence's token ids
sources      the forms in which users give an image: content parts, paths, URLs and bytes
decode       read an image file as a viewer would show it
table        a dataset's images, on disk
store        find the file of an image, given its key
resizing     the size to which the processor scales an image
processor    the model's own processor: the tokens that an image takes, and its pixel values
"""
