"""Opens what a user names by a path or a string: models, attacks, threats and data.

- `saved` has `jaxdef.save` and `jaxdef.load`, which opens ONNX and Keras through `model_files`.
- `datasets` has `jaxdef.load_data`, which fits the data to a named model.
- `specs` interprets the command line's names, and `user_files` runs a `file.py:function`.
- `opened` has the record in which `saved` and `specs` return a model.

This package lies above `defenses` and `detectors`, since a checkpoint may hold any of their
classes.
"""
