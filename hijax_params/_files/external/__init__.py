"""Other tools' files, which hold plain numbers under those tools' names.

`model.py` shows a tree as such a tool would see it. A load goes from `source.py` through `matching.py` to
`conversion.py`, and a save takes its numbers from `values.py`.
"""
