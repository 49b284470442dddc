"""The vision side of a vision-language model, which padless keeps apart from the language model.

tower        turns an image into one feature vector for each of its tokens
features     runs the tower once for each distinct image of a step
training     passes the features' gradients on to the tower, if that is trained
embeddings   puts those vectors into the language model's forward pass
positions    Qwen's position ids, which have three axes
self_check   compares all that with transformers' own multimodal model, at start-up
"""
