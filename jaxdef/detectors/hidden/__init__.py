"""Finding the hidden layers of a user's model from its structure.

`graph` traces the model into a list of tensors, `naming` decides which of them are layers, and
`extractor.Layers` reads them.
"""
