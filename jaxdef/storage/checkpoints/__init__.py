"""The checkpoint format: `codec` turns a tree into JSON and arrays, and `folder` stores those.

`jaxdef.adapters.checkpoints` adds the handling of users' own models, and is the usual way in.
"""
